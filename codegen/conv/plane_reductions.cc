#include "codegen/conv/plane_reductions.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_set.h"
#include "codegen/conv/schedule.h"
#include "codegen/row/variance_match.h"
#include "ir/graph/builder.h"
#include "passes/fusion/early_fusion.h"

namespace opf {
namespace {

Value* Deviations(Builder& builder, Expr x, const Ints& axes, int64_t length) {
  const auto body = std::make_shared<Graph>();
  Builder inner(*body);
  const Expr own = inner.Wrap(body->AddInput(x->type));
  const Expr centered = own - Reduce(Op::kReduceSum, own, axes) / static_cast<double>(length);
  body->AddOutput(Reduce(Op::kReduceSum, centered * centered, axes));
  Node& node = builder.EmitNode(Op::kComposite, {x}, attr::Composite{"SquaredDeviations", body},
                                {body->outputs()[0]->type});
  node.role = Role::kSquaredDeviations;
  return node.result();
}

bool OnlyReinterprets(const Node& node) {
  return node.op == Op::kReshape || (node.op == Op::kConvert && IsHalf(node.operands[0]->dtype()));
}

// With its own Reshape and Convert, so that what the kernel stores for other readers stays narrow.
void Hoist(Graph& graph, Node& total) {
  Value* deviations_of = DeviationsOperand(total);
  Value* operand = deviations_of != nullptr ? deviations_of : total.operands[0];
  Value* source = operand;
  while (OnlyReinterprets(*source->producer)) source = source->producer->operands[0];
  Builder builder(graph, *std::next(source->producer->position), total.origins);
  const Expr x = Reshape(Convert(builder.Wrap(source), operand->dtype()), operand->shape());
  const Ints& axes = total.reduce().axes;
  Graph::ReplaceUses(total.result(), deviations_of != nullptr
                                         ? Deviations(builder, x, axes, ReductionLength(total))
                                         : Reduce(total.op, x, axes));
}

}  // namespace

void HoistPlaneReductions(Graph& graph, PassContext& context) {
  absl::flat_hash_set<const Node*> after_conv;
  std::vector<Node*> totals;
  for (Node& node : graph.nodes()) {
    const bool follows = std::ranges::any_of(node.operands, [&](const Value* operand) {
      return after_conv.contains(operand->producer);
    });
    if (follows && IsPlaneReduction(node)) totals.push_back(&node);
    if (IsPackedConv(node) ||
        (follows && (IsElementwise(node.op) || IsView(node.op) || IsReduce(node.op))))
      after_conv.insert(&node);
  }
  // A variance goes first, while its mean still reads the same operand.
  for (Node* total : totals | std::views::reverse) {
    if (context.Decide(step::kHoistTotals, total->origins)) Hoist(graph, *total);
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
