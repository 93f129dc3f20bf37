#include "ir/tensor/type.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "support/error.h"

namespace opf {
namespace {

// Whether `capped` is min(size, c) for a number c above 1, as when a table is sliced to a
// sequence's length. The two then broadcast only where they are equal.
bool IsCapped(const Dim& capped, const Dim& size) {
  if (capped.terms().size() != 1) return false;
  return std::ranges::any_of(capped.terms().begin()->first[0].operands, [&](const Dim& cap) {
    return cap.is_constant() && cap.constant() > 1 && capped == Min(size, cap);
  });
}

}  // namespace

bool Type::is_static() const { return has_shape && std::ranges::all_of(shape, &Dim::is_constant); }

Ints Type::sizes() const { return ToInts(shape); }

int64_t Type::elements() const { return Product(shape).constant(); }

int64_t Type::bytes() const { return ByteSize(dtype, {elements()}); }

std::string Type::ToString() const {
  return absl::StrCat(dtype, has_shape ? opf::ToString(shape) : "[*]");
}

Ints ToInts(const Shape& shape) {
  Ints sizes;
  sizes.reserve(shape.size());
  for (const Dim& dim : shape) sizes.push_back(dim.constant());
  return sizes;
}

std::string ToString(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string ToString(const Ints& sizes) { return ToString(ToShape(sizes)); }

Dim Product(std::span<const Dim> dims) {
  return std::accumulate(dims.begin(), dims.end(), Dim(1), std::multiplies<>());
}

int64_t Product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, CheckedMul);
}

int64_t ByteSize(DType dtype, const Ints& sizes) {
  return CheckedAdd(CheckedMul(Product(sizes), BitWidth(dtype)), 7) / 8;
}

Shape Broadcast(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    Dim& dim = result[result.size() - shorter.size() + i];
    const Dim& other = shorter[i];
    if (other == dim || other == 1 || IsCapped(other, dim)) continue;
    if (dim == 1 || (!dim.is_constant() && other.is_constant()) || IsCapped(dim, other)) {
      dim = other;
    } else if (other.is_constant()) {
      throw InvalidInput("shapes ", ToString(a), " and ", ToString(b), " do not broadcast");
    } else if (!dim.is_constant()) {
      throw Unsupported("how ", ToString(a), " and ", ToString(b), " broadcast is not known");
    }
  }
  return result;
}

bool BroadcastsTo(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](const Dim& a, const Dim& b) { return a == 1 || a == b; });
}

Ints Range(int64_t first, int64_t last) {
  Ints values(std::max<int64_t>(last - first, 0));
  std::iota(values.begin(), values.end(), first);
  return values;
}

}  // namespace opf
