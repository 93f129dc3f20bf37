#include "codegen/scalar/size_arguments.h"

#include <algorithm>
#include <bit>

#include "absl/strings/substitute.h"

namespace opf {
namespace {

// Such as those of a vector's lanes.
constexpr int64_t kLargestStructuralNumber = 8;

// For Quotient in kernels/common/sizes.cuh: a shift in the upper half, and a factor in the lower.
int64_t Reciprocal(uint64_t divisor) {
  if (divisor > INT32_MAX) return int64_t{32} << 32;
  const uint64_t shift = std::bit_width(divisor - 1);
  const uint64_t factor = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  return static_cast<int64_t>(shift << 32 | factor);
}

}  // namespace

bool SizeArguments::HasRoom() const {
  // Parameters are limited to 4 KB on older drivers.
  constexpr size_t kMostArguments = 128;
  return are_arguments_ && values_.size() < kMostArguments;
}

std::string SizeArguments::Argument(int64_t value, std::string_view use) {
  const auto [entry, is_new] = positions_.try_emplace({value, std::string(use)}, values_.size());
  if (is_new) values_.push_back(value);
  return absl::StrCat("sizes.lanes[", entry->second, "]");
}

std::string SizeArguments::Size(int64_t size) { return Size(size, absl::StrCat(values_.size())); }

std::string SizeArguments::Size(int64_t size, std::string_view use) {
  return HasRoom() ? absl::StrCat("Index(", Argument(size, use), ")") : absl::StrCat(size);
}

std::string SizeArguments::Stride(int64_t stride, std::string_view use) {
  const bool is_fixed =
      std::abs(stride) <= kLargestStructuralNumber ||
      std::ranges::any_of(widths_, [&](int64_t all) { return all % stride == 0; });
  return is_fixed ? absl::StrCat(stride) : Size(stride, use);
}

std::string SizeArguments::Offset(int64_t offset) {
  const bool is_fixed =
      std::abs(offset) <= kLargestStructuralNumber ||
      std::ranges::any_of(widths_, [&](int64_t all) { return std::abs(offset) < all; });
  return is_fixed ? absl::StrCat(offset) : Size(offset, "offset");
}

std::string SizeArguments::Division(std::string_view function, char sign,
                                    const std::string& dividend, int64_t divisor) {
  if (!HasRoom()) return absl::Substitute("Unsigned($0) $1 $2", dividend, sign, divisor);
  const std::string whole = Argument(divisor, dividend);
  return absl::Substitute("$0(Unsigned($1), $2, $3)", function, dividend, whole,
                          Argument(Reciprocal(divisor), whole));
}

std::string SizeArguments::Quotient(const std::string& dividend, int64_t divisor) {
  return Division("Quotient", '/', dividend, divisor);
}

std::string SizeArguments::Remainder(const std::string& dividend, int64_t divisor) {
  return Division("Remainder", '%', dividend, divisor);
}

}  // namespace opf
