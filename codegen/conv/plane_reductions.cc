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

// The exponentials of 16-bit values, which are only summed and scaled.
bool AreWideSoftmaxTerms(const Value* terms) {
  const auto sums_or_scales = [](Op op) { return op == Op::kReduceSum || op == Op::kMul; };
  return terms->producer->op == Op::kExp && !IsHalf(terms->dtype()) &&
         IsHalf(BeforeReinterpreting(terms->producer->operands[0])->dtype()) &&
         std::ranges::all_of(terms->users, sums_or_scales, &Node::op);
}

// With its own Reshape, Convert and a softmax's Exp, so that what the kernel stores for other
// readers stays narrow.
void Hoist(Graph& graph, Node& total) {
  Value* deviations_of = DeviationsOperand(total);
  Value* operand = deviations_of != nullptr ? deviations_of : total.operands[0];
  Value* source = BeforeReinterpreting(operand);
  const bool of_exponentials = AreWideSoftmaxTerms(source);
  if (of_exponentials) source = BeforeReinterpreting(source->producer->operands[0]);
  Builder builder(graph, *std::next(source->producer->position), total.origins);
  Expr x = Reshape(Convert(builder.Wrap(source), operand->dtype()), operand->shape());
  if (of_exponentials) x = Apply(Op::kExp, x);
  const Ints& axes = total.reduce().axes;
  Graph::ReplaceUses(total.result(), deviations_of != nullptr
                                         ? Deviations(builder, x, axes, ReductionLength(total))
                                         : Reduce(total.op, x, axes));
}

}  // namespace

Value* BeforeReinterpreting(Value* value) {
  while (value->producer->op == Op::kReshape ||
         (value->producer->op == Op::kConvert && IsHalf(value->producer->operands[0]->dtype())))
    value = value->producer->operands[0];
  return value;
}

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
