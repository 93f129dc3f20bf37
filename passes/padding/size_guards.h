// What a graph with symbolic sizes takes for granted: that sizes which meet are equal, that slices
// and windows fit, and that no free size but a count is 0. For other sizes, only an import with
// those sizes knows the result, or the error.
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
  Dim unless_zero = 1;  // The size of a result, which reads nothing if it is empty.

  bool HoldsAt(const SizeValues& sizes) const;
  bool HoldsThroughout(const SizeBox& box) const;
  std::string ToString() const;
};

// `graph` has primitives only.
std::vector<SizeGuard> FindSizeGuards(const Graph& graph);

// What lowerings take for granted. `graph` still has its composites.
std::vector<SizeGuard> FindCompositeGuards(const Graph& graph);

}  // namespace opf
