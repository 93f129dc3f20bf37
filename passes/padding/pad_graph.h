// Turns a graph with free sizes into one with fixed sizes that serves a whole box of them. Each
// value is stored at its capacity, which is its shape at the box's highest sizes. The sizes of a
// run are one more input, and whatever would read padding is masked by them. So the result compiles
// as any other graph does, and a run with new sizes changes nothing in its plan.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/sizes/size_box.h"
#include "passes/padding/finite_padding.h"

namespace opf {

inline constexpr int64_t kMostSizesInRun = 96;

struct PaddedOutput {
  Shape shape;
  bool has_zero_padding = false;
  bool is_growth = false;  // It differs from an input only in that input's padding.
};

// It holds for sizes that pass the graph's guards, if the box's highest ones do so too, and if no
// extent exceeds its capacity. The padding of the inputs must be zero.
struct PaddedGraph {
  // An input that grows into an output, as a cache does, has that output's capacity.
  Graph graph;
  Shape sizes;  // The elements of its last input.
  Shape extents;
  std::vector<PaddedOutput> outputs;
};

// A count that a graph computes, and that stays on the device.
struct Count {
  std::string name;
  Dim bound;
  const Value* value = nullptr;
};

// `graph` has primitives only. Throws Unsupported if one cannot take padded operands.
PaddedGraph PadGraph(const Graph& graph, const FinitePadding& finite, const SizeBox& box,
                     std::span<const Count> counts);

}  // namespace opf
