// One language for data movement, shared by the evaluator, the cost model and the emitters.
#pragma once

#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// Maps a row-major position in a space of `axes` to offset + sum(index on axis * its stride).
struct IndexMap {
  struct Axis {
    int64_t extent;
    int64_t stride;
  };

  int64_t offset = 0;
  std::vector<Axis> axes;

  // The same map with no axes of extent 1, and with neighbours merged where the strides allow.
  IndexMap Coalesced() const;
  int64_t extent() const;
};

Ints RowMajorStrides(const Ints& sizes);

// From a position in the result of a view to the position in its operand. Sizes must be static.
IndexMap ViewMap(Op op, const Attributes& attributes, const Ints& operand, const Ints& result);
IndexMap ViewMap(const Node& view);
// The other way, for a Transpose.
IndexMap InverseMap(const Node& transpose);
Ints InverseOrder(const Ints& order);

// From a position in `to` to the position in `from`, which broadcasts to it.
IndexMap BroadcastMap(const Ints& from, const Ints& to);

// A reduction reads its operand at kept(position in the result) + reduced(step).
struct ReduceMaps {
  IndexMap kept;
  IndexMap reduced;
};
ReduceMaps SplitAxes(const Ints& operand, const Ints& reduced_axes);

}  // namespace opf
