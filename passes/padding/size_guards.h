// What a graph with symbolic sizes takes for granted: that sizes which meet are equal, that slices
// and windows fit, and that no free size is zero. For other sizes, only an import with those sizes
// knows the result, or the error.
#pragma once

#include <string>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/sizes/size_box.h"

namespace opf {

struct SizeGuard {
  Dim left, right;
  bool is_equality = false;  // Otherwise left >= right.

  bool HoldsAt(const SizeValues& sizes) const;
  bool HoldsThroughout(const SizeBox& box) const;
  std::string ToString() const;
};

// `graph` has primitives only.
std::vector<SizeGuard> FindSizeGuards(const Graph& graph);

}  // namespace opf
