#include "ir/sizes/nonzero_sizes.h"

#include <algorithm>

namespace opf {
namespace {

// A product is 0 only if one of these is.
std::set<std::string> FactorTexts(const Dim& size) {
  if (size.offset() != 0 || size.terms().size() != 1) return {size.ToString()};
  std::set<std::string> texts;
  for (const Dim::Factor& factor : size.terms().begin()->first) texts.insert(factor.text);
  return texts;
}

}  // namespace

void NonZeroSizes::Add(const Dim& size) {
  if (!size.is_constant()) factors_.merge(FactorTexts(size));
}

bool NonZeroSizes::Contains(const Dim& size) const {
  return (size - 1).IsNonNegative() || std::ranges::includes(factors_, FactorTexts(size));
}

}  // namespace opf
