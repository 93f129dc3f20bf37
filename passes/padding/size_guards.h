// What a graph with symbolic sizes takes for granted: that sizes which meet are equal, that slices
// and windows fit, and that no free size is 0 or 1. For other sizes, only an import with those
// sizes knows the result, or the error.
#pragma once

#include <string>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/sizes/size_box.h"

namespace opf {

struct SizeGuard {
  enum class Relation { kAtLeast, kEqual, kDifferent };

  Dim left, right;
  Relation relation = Relation::kAtLeast;

  bool HoldsAt(const SizeValues& sizes) const;
  bool HoldsThroughout(const SizeBox& box) const;
  std::string ToString() const;
};

// `graph` has primitives only.
std::vector<SizeGuard> FindSizeGuards(const Graph& graph);

// Resize copies an axis whose size stays, so it takes sizes that are spelled apart to differ.
// `graph` still has its composites.
std::vector<SizeGuard> FindResizeGuards(const Graph& graph);

}  // namespace opf
