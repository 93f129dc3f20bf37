// Values for named sizes, and what holds for a dimension over a range of each.
#pragma once

#include <map>
#include <string>

#include "ir/sizes/dim.h"

namespace opf {

using SizeValues = std::map<std::string, int64_t>;

// `sizes` has every name in `dim`. Throws if it overflows or divides by zero.
int64_t ValueAt(const Dim& dim, const SizeValues& sizes);

// All sizes from `low` to `high`, both included.
struct SizeBox {
  SizeValues low, high;

  // Equal to `dim` throughout the box, without the names and the minima that do not vary in it.
  Dim Simplify(const Dim& dim) const;
  // True only if that holds throughout the box.
  bool IsNonNegative(const Dim& dim) const;
  // Such as "batch=4 seq=65..96".
  std::string ToString() const;
};

}  // namespace opf
