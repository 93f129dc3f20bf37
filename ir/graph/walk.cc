#include "ir/graph/walk.h"

#include "absl/container/flat_hash_set.h"

namespace opf {
namespace {

template <class AddNeighbours>
Walked WalkFrom(std::vector<Node*> level, int steps, Visitor visit, AddNeighbours add_neighbours) {
  Walked walked;
  absl::flat_hash_set<const Node*> seen;
  for (; !level.empty(); --steps) {
    for (Node* node : std::exchange(level, {})) {
      const Visit verdict = seen.insert(node).second ? visit(*node) : Visit::kStop;
      if (verdict == Visit::kFound) {
        walked.found = node;
        return walked;
      }
      walked.was_cut |= verdict == Visit::kFollow && steps == 0;
      if (verdict == Visit::kStop || steps == 0) continue;
      walked.followed.push_back(node);
      add_neighbours(*node, level);
    }
  }
  return walked;
}

}  // namespace

Walked WalkProducers(const Value* value, int steps, Visitor visit) {
  return WalkFrom({value->producer}, steps, visit, [](const Node& node, std::vector<Node*>& next) {
    for (const Value* operand : node.operands) next.push_back(operand->producer);
  });
}

Walked WalkUsers(const Value* value, int steps, Visitor visit) {
  return WalkFrom(value->users, steps, visit, [](const Node& node, std::vector<Node*>& next) {
    for (const auto& result : node.results)
      next.insert(next.end(), result->users.begin(), result->users.end());
  });
}

bool IsWeight(const Value* value) {
  constexpr int kMostSteps = 20;
  return WalkProducers(value, kMostSteps,
                       [](const Node& node) {
                         if (node.op == Op::kInput || node.op == Op::kDims ||
                             node.op == Op::kSeed || node.op == Op::kUnpack)
                           return Visit::kFound;
                         return FollowIf(!node.operands.empty());
                       })
      .found_none();
}

absl::flat_hash_set<const Node*> FindVaryingNodes(const Graph& graph) {
  absl::flat_hash_set<const Node*> varying;
  const auto varies = [&](const Value* value) { return varying.contains(value->producer); };
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kInput || node.op == Op::kSeed || node.op == Op::kUnpack ||
        std::ranges::any_of(node.operands, varies))
      varying.insert(&node);
  }
  return varying;
}

}  // namespace opf
