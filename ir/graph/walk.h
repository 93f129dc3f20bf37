// A bounded search through the nodes in front of a value, or behind it:
//   const bool leads_to_relu = WalkUsers(value, 4, [](const Node& node) {
//     return node.op == Op::kRelu ? Visit::kFound : FollowIf(IsView(node.op));
//   }).found != nullptr;
#pragma once

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "ir/graph/graph.h"

namespace opf {

enum class Visit { kFound, kFollow, kStop };
inline Visit FollowIf(bool condition) { return condition ? Visit::kFollow : Visit::kStop; }

struct Walked {
  Node* found = nullptr;
  std::vector<Node*> followed;
  bool was_cut = false;  // A path led on beyond the bound.

  bool found_none() const { return found == nullptr && !was_cut; }
};

// Both visit each node once, the nearest first, and follow at most `steps` nodes on any path.
using Visitor = absl::FunctionRef<Visit(const Node&)>;
Walked WalkProducers(const Value* value, int steps, Visitor visit);
Walked WalkUsers(const Value* value, int steps, Visitor visit);

// Whether it follows from constants alone, in a few steps.
bool IsWeight(const Value* value);

// The value whose buffer `value` shares.
template <class ValueOrConst>
ValueOrConst* BeforeReshapes(ValueOrConst* value) {
  while (value->producer->op == Op::kReshape) value = value->producer->operands[0];
  return value;
}

// The value whose elements `value` shows.
template <class ValueOrConst>
ValueOrConst* BeforeViews(ValueOrConst* value) {
  while (IsView(value->producer->op)) value = value->producer->operands[0];
  return value;
}

// Those whose results may change from run to run.
absl::flat_hash_set<const Node*> FindVaryingNodes(const Graph& graph);

}  // namespace opf
