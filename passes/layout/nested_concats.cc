#include "passes/layout/nested_concats.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/graph/walk.h"
#include "passes/layout/placed_concats.h"

namespace opf {
namespace {

bool JoinsWholeChannels(const Node& node) {
  const auto is_whole = [](const Value* part) {
    const int64_t bytes = part->shape()[1].constant() * ByteWidth(part->dtype());
    return bytes >= kLeastPartRowBytes && bytes % kTileAlignment == 0;
  };
  return node.op == Op::kConcat && node.role == Role::kNone && node.concat().axis == 1 &&
         node.result()->type.rank() >= 3 && node.result()->type.elements() > 0 &&
         std::ranges::all_of(node.operands, is_whole);
}

}  // namespace

void MarkAppends(Graph& graph, PassContext& context) {
  for (Value* output : graph.outputs()) {
    Node& concat = *BeforeReshapes(output)->producer;
    if (concat.op != Op::kConcat || concat.operands.size() != 2 || concat.role != Role::kNone)
      continue;
    const Shape& shape = concat.result()->shape();
    const auto is_whole = [](const Value* part) {
      return part->type.bytes() > 0 && part->type.bytes() % kTileAlignment == 0;
    };
    if (BeforeReshapes(concat.operands[0])->producer->op == Op::kInput &&
        Product(std::span(shape).first(concat.concat().axis)) == 1 &&
        std::ranges::all_of(concat.operands, is_whole) &&
        context.Decide(step::kStoreIntoPlace, concat.origins))
      concat.role = Role::kGrows;
  }
}

void NestConcats(Graph& graph, PassContext& context) {
  std::vector<Node*> concats;
  for (Node& node : graph.nodes()) {
    if (JoinsWholeChannels(node)) concats.push_back(&node);
  }
  if (concats.size() < 2 || std::ranges::none_of(graph.nodes(), IsConv, &Node::op)) return;
  const absl::flat_hash_set<const Node*> varying = FindVaryingNodes(graph);
  // By their parts, as they were.
  absl::flat_hash_map<std::vector<Value*>, Node*> earlier;
  absl::flat_hash_set<const Value*> extended;
  for (Node* concat : concats) {
    std::vector<Value*> parts = concat->operands;
    const auto found = earlier.find(std::vector(parts.begin(), parts.end() - 1));
    const bool is_flat = found != earlier.end();
    Value* base = is_flat ? found->second->result() : parts[0];
    const bool is_nested = !is_flat && parts.size() == 2 && base->users.size() > 1 &&
                           base->producer->op == Op::kConcat && base->producer->concat().axis == 1;
    if ((is_flat || is_nested) && varying.contains(concat) && extended.insert(base).second &&
        context.Decide(step::kStoreIntoPlace, concat->origins)) {
      Node& nested = graph.InsertCopy(*concat, *concat, {base, parts.back()});
      Graph::ReplaceUses(concat->result(), nested.result());
      nested.role = base->producer->role = Role::kGrows;
      concat = &nested;
    }
    earlier.emplace(std::move(parts), concat);
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
