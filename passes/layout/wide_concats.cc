#include "passes/layout/wide_concats.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/graph/builder.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

constexpr int64_t kMostParts = 32;

struct Part {
  Value* value;
  size_t ready;  // The position of the first node that could read it.
};

// The same value through views of the builder's own, since the first ones may come much later.
Expr WithOwnViews(Builder& builder, Node& before, Value* value) {
  const Node& view = *value->producer;
  if (!IsView(view.op)) return builder.Wrap(value);
  Value* operand = WithOwnViews(builder, before, view.operands[0]);
  return builder.Wrap(builder.graph().InsertCopy(before, view, {operand}).result());
}

}  // namespace

void SplitWideConcats(Graph& graph) {
  std::vector<Node*> wide;
  for (Node& node : graph.nodes()) {
    if (node.op == Op::kConcat && std::ssize(node.operands) > kMostParts) wide.push_back(&node);
  }
  if (wide.empty()) return;
  std::vector<Node*> nodes;
  absl::flat_hash_map<const Node*, size_t> positions;
  for (Node& node : graph.nodes()) {
    positions[&node] = nodes.size();
    nodes.push_back(&node);
  }
  for (Node* concat : wide) {
    // Each group is joined as soon as it is complete, so its parts are soon free again, and the
    // fuser need not look far.
    std::vector<Part> parts;
    parts.reserve(concat->operands.size());
    for (Value* operand : concat->operands)
      parts.push_back({operand, std::max(positions.at(BeforeViews(operand)->producer) + 1,
                                         graph.inputs().size())});
    while (parts.size() > 1) {
      const int64_t count = std::ssize(parts);
      const int64_t groups = CeilDiv(count, kMostParts);
      std::vector<Part> joined;
      for (int64_t group = 0; group < groups; ++group) {
        const std::span own(parts.begin() + count * group / groups,
                            parts.begin() + count * (group + 1) / groups);
        const size_t ready = std::ranges::max(own, {}, &Part::ready).ready;
        Builder builder(graph, *nodes[ready], concat->origins);
        std::vector<Expr> values;
        for (const Part& part : own)
          values.push_back(WithOwnViews(builder, *nodes[ready], part.value));
        joined.push_back({Concat(values, concat->concat().axis), ready});
      }
      parts = std::move(joined);
    }
    Graph::ReplaceUses(concat->result(), parts[0].value);
    const size_t position = positions.at(concat);
    positions[parts[0].value->producer] = position;
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
