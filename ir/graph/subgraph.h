// The part of a graph that some of its values need, as a graph of its own.
#pragma once

#include <functional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/graph/graph.h"

namespace opf {

using ValueTest = std::function<bool(const Value*)>;

// The nodes that compute `values` from those that are given, in the order in which they were made.
std::vector<const Node*> NodesBehind(const std::vector<Value*>& values, const ValueTest& is_given);

// Those behind `values` whose results neither constants nor the inputs' sizes give.
absl::flat_hash_set<const Node*> FindNodesOfData(const std::vector<Value*>& values);
inline bool DependsOnData(Value* value) {
  return FindNodesOfData({value}).contains(value->producer);
}

struct Subgraph {
  Graph graph;
  std::vector<const Value*> inputs;  // The given values that its inputs stand for.
};

// A copy of what computes `outputs`. The nodes must have been made in topological order, and the
// graph's inputs must count as given.
Subgraph Extract(const std::vector<Value*>& outputs, const ValueTest& is_given);

}  // namespace opf
