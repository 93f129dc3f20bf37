// The part of a graph that some of its values need, as a graph of its own.
#pragma once

#include <functional>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

using ValueTest = std::function<bool(const Value*)>;

// The nodes that compute `values` from those that are given, in the order in which they were made.
std::vector<const Node*> NodesBehind(const std::vector<Value*>& values, const ValueTest& is_given);

struct Subgraph {
  Graph graph;
  std::vector<const Value*> inputs;  // The given values that its inputs stand for.
};

// A copy of what computes `outputs`. The nodes must have been made in topological order, and the
// graph's inputs must count as given.
Subgraph Extract(const std::vector<Value*>& outputs, const ValueTest& is_given);

}  // namespace opf
