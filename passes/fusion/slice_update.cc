#include "passes/fusion/slice_update.h"

#include <algorithm>

#include "ir/graph/subgraph.h"

namespace opf {
namespace {

// The node of this op that gives `value` but for reshapes, or null.
const Node* ComputedBy(Op op, const Value* value, const ValueTest& is_given) {
  while (!is_given(value) && value->producer->op == Op::kReshape)
    value = value->producer->operands[0];
  return !is_given(value) && value->producer->op == op ? value->producer : nullptr;
}

std::optional<SliceUpdate> MatchUpdate(const Node& choice, const ValueTest& is_given) {
  if (choice.op != Op::kWhere || !is_given(choice.operands[2])) return std::nullopt;
  const Node* comparison = ComputedBy(Op::kEqual, choice.operands[0], is_given);
  if (comparison == nullptr ||
      ComputedBy(Op::kIota, comparison->operands[0], is_given) == nullptr ||
      comparison->operands[1]->type.elements() != 1)
    return std::nullopt;
  const Type& type = choice.result()->type;
  const Ints along = choice.operands[0]->type.sizes();
  const int64_t length = Product(along);
  const int64_t from_end = std::ranges::find(along, length) - along.end();
  Value* part = choice.operands[1];
  if (length < 2 || from_end == 0 || choice.operands[2]->type != type ||
      part->type.elements() * length != type.elements() ||
      (-from_end <= part->type.rank() && part->shape().end()[from_end] != 1))
    return std::nullopt;
  return SliceUpdate{comparison->operands[1], part, choice.operands[2], length,
                     Product(std::span(type.shape).last(-from_end - 1)).constant()};
}

Value* CopyOfComparison(Graph& graph, Node& choice, const Value* condition) {
  const Node& node = *condition->producer;
  std::vector<Value*> operands = node.operands;
  if (node.op == Op::kReshape) operands[0] = CopyOfComparison(graph, choice, operands[0]);
  Node& copy = graph.InsertCopy(choice, node, std::move(operands));
  copy.origins = choice.origins;
  return copy.result();
}

}  // namespace

std::optional<SliceUpdate> AsSliceUpdate(const Region& region, const Value* output) {
  return MatchUpdate(*output->producer,
                     [&](const Value* value) { return region.InputIndex(value) >= 0; });
}

void UnshareUpdatedPositions(Graph& graph) {
  for (Node& node : graph.nodes()) {
    if (MatchUpdate(node, [](const Value* value) { return value->producer->op == Op::kInput; }))
      Graph::SetOperand(node, 0, CopyOfComparison(graph, node, node.operands[0]));
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
