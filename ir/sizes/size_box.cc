#include "ir/sizes/size_box.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "support/error.h"

namespace opf {
namespace {

struct Interval {
  int64_t low, high;
};

int64_t FloorOfQuotient(int64_t a, int64_t b) { return FloorDiv(a, b).constant(); }

// For a function that is monotone in each operand.
Interval OverCorners(Interval a, Interval b, int64_t (*function)(int64_t, int64_t)) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

Interval BoundsOf(const Dim& dim, const SizeBox& box);

Interval BoundsOf(const Dim::Factor& factor, const SizeBox& box) {
  if (factor.kind == Dim::Factor::Kind::kSymbol)
    return {box.low.at(factor.text), box.high.at(factor.text)};
  const Interval a = BoundsOf(factor.operands[0], box);
  const Interval b = BoundsOf(factor.operands[1], box);
  if (factor.kind == Dim::Factor::Kind::kMin)
    return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (b.low <= 0 && b.high >= 0) throw Unsupported("the size ", factor.operands[1], " may be zero");
  return OverCorners(a, b, FloorOfQuotient);
}

Interval BoundsOf(const Dim& dim, const SizeBox& box) {
  Interval sum{dim.offset(), dim.offset()};
  for (const auto& [factors, coefficient] : dim.terms()) {
    Interval term{coefficient, coefficient};
    for (const Dim::Factor& factor : factors)
      term = OverCorners(term, BoundsOf(factor, box), CheckedMul);
    sum = {CheckedAdd(sum.low, term.low), CheckedAdd(sum.high, term.high)};
  }
  return sum;
}

Dim SimplifyFactor(const Dim::Factor& factor, const SizeBox& box) {
  if (factor.kind == Dim::Factor::Kind::kSymbol) {
    const int64_t low = box.low.at(factor.text);
    return low == box.high.at(factor.text) ? Dim(low) : Dim::Symbol(factor.text);
  }
  Dim a = box.Simplify(factor.operands[0]);
  Dim b = box.Simplify(factor.operands[1]);
  if (factor.kind == Dim::Factor::Kind::kFloorDiv) {
    const Dim quotient = FloorDiv(a, b);
    const Interval bounds = BoundsOf(quotient, box);
    return bounds.low == bounds.high ? Dim(bounds.low) : quotient;
  }
  const Interval lead = BoundsOf(b - a, box);
  if (lead.low >= 0) return a;
  return lead.high <= 0 ? b : Min(a, b);
}

}  // namespace

int64_t ValueAt(const Dim& dim, const SizeValues& sizes) {
  int64_t sum = dim.offset();
  for (const auto& [factors, coefficient] : dim.terms()) {
    int64_t term = coefficient;
    for (const Dim::Factor& factor : factors) {
      if (factor.kind == Dim::Factor::Kind::kSymbol) {
        term = CheckedMul(term, sizes.at(factor.text));
        continue;
      }
      const int64_t a = ValueAt(factor.operands[0], sizes);
      const int64_t b = ValueAt(factor.operands[1], sizes);
      const bool is_min = factor.kind == Dim::Factor::Kind::kMin;
      term = CheckedMul(term, is_min ? std::min(a, b) : FloorOfQuotient(a, b));
    }
    sum = CheckedAdd(sum, term);
  }
  return sum;
}

Dim SizeBox::Simplify(const Dim& dim) const {
  Dim sum = dim.offset();
  for (const auto& [factors, coefficient] : dim.terms()) {
    Dim term = coefficient;
    for (const Dim::Factor& factor : factors) term = term * SimplifyFactor(factor, *this);
    sum = sum + term;
  }
  return sum;
}

bool SizeBox::IsNonNegative(const Dim& dim) const {
  if (BoundsOf(dim, *this).low >= 0) return true;
  // Intervals do not see that n - 2 * div(n, 2) is never negative, but trying each n does.
  constexpr int64_t kMostTried = 4096;
  std::set<std::string> names;
  dim.CollectSymbols(names);
  if (names.size() != 1) return false;
  const std::string& name = *names.begin();
  if (high.at(name) - low.at(name) > kMostTried) return false;
  SizeValues sizes = low;
  for (int64_t& size = sizes.at(name); size <= high.at(name); ++size) {
    if (ValueAt(dim, sizes) < 0) return false;
  }
  return true;
}

std::string SizeBox::ToString() const {
  return absl::StrJoin(low, " ", [&](std::string* out, const auto& entry) {
    const auto& [name, least] = entry;
    absl::StrAppend(out, name, "=", least);
    if (high.at(name) != least) absl::StrAppend(out, "..", high.at(name));
  });
}

}  // namespace opf
