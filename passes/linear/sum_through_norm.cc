// mean((x - m) * r * g + b) = (mean(x) - m) * r * g + b, where m, r, g and b do not vary along the
// summed axes. So a global pool behind a norm joins the norm's own statistics, and needs no pass of
// its own.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "passes/linear/constant_checks.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

// Of the node's result, those in front of the last axes, along which its second operand is uniform.
int64_t LeadingAxes(const Node& node) {
  const Shape& shape = node.operands[1]->shape();
  const auto varying =
      std::ranges::find_if(shape | std::views::reverse, [](const Dim& dim) { return dim != 1; });
  return varying == shape.rend() ? 0 : node.result()->type.rank() - (varying - shape.rbegin());
}

bool IsUniformOverRows(const Node& node, int64_t length) {
  const Ints sizes = node.result()->type.sizes();
  return node.operands[0]->type == node.result()->type &&
         Product(std::span(sizes).subspan(LeadingAxes(node))) % length == 0;
}

// The x - m of 1 / sqrt(mean((x - m)^2) + epsilon). That factor is never infinite, which would make
// NaN of terms with both signs.
Value* CenteredOperandOf(Value* factor) {
  Value* centered = nullptr;
  Value* same = nullptr;
  double count = 0;
  double epsilon = 0;
  const auto squares = Is(Op::kReduceSum, Is(Op::kMul, Any(centered), Any(same)));
  const auto is_scaled_by = [&](Op op) {
    return Is(Op::kReciprocal,
              Is(Op::kSqrt, Is(Op::kAdd, Is(op, squares, Number(count)), Number(epsilon))))(factor);
  };
  const bool matches = is_scaled_by(Op::kDiv) || is_scaled_by(Op::kMul);
  return matches && centered == same && count > 0 && epsilon > 0 &&
                 centered->producer->op == Op::kSub
             ? centered
             : nullptr;
}

// From `value` back to the subtraction of a norm's mean. None if anything else lies between.
std::vector<const Node*> StepsToNorm(const Value* value, int64_t length) {
  constexpr size_t kMostSteps = 16;
  std::vector<const Node*> steps;
  for (; value->users.size() == 1 && steps.size() < kMostSteps;
       value = value->producer->operands[0]) {
    const Node& node = *steps.emplace_back(value->producer);
    if (node.op == Op::kConvert || node.op == Op::kReshape) continue;
    if ((node.op != Op::kAdd && node.op != Op::kMul) || !IsUniformOverRows(node, length)) return {};
    if (node.op == Op::kMul && CenteredOperandOf(node.operands[1]) == node.operands[0]) {
      if (!IsUniformOverRows(*steps.emplace_back(node.operands[0]->producer), length)) return {};
      return steps;
    }
    const Tensor* numbers = ConstantBehindViews(node.operands[1]);
    if (numbers == nullptr || std::isinf(LargestMagnitude(*numbers))) return {};
  }
  return {};
}

Replacement SumThroughNorm(Rewriter& r) {
  const Expr summed = r.operand(0);
  const Ints& axes = r.node().reduce().axes;
  if (!IsFloat(summed.dtype()) || !summed->type.is_static() || summed->type.elements() == 0 ||
      axes != Range(summed.rank() - std::ssize(axes), summed.rank()))
    return {};
  const int64_t length = summed->type.elements() / r.root()->type.elements();
  const std::vector<const Node*> steps = StepsToNorm(summed, length);
  if (steps.empty() || length == 1) return {};
  const Expr x = r.Wrap(steps.back()->operands[0]);
  Expr mean =
      Reduce(Op::kReduceSum, Reshape(x, summed.shape()), axes) / static_cast<double>(length);
  for (const Node* step : steps | std::views::reverse) {
    r.Absorb(step->result());
    if (step->operands.size() < 2) continue;
    const Expr other = Convert(r.Wrap(step->operands[1]), x.dtype());
    const Ints sizes = step->result()->type.sizes();
    const int64_t trailing = std::ssize(sizes) - LeadingAxes(*step);
    Shape rows = ToShape(Ints(sizes.begin(), sizes.end() - trailing));
    rows.emplace_back(Product(std::span(sizes).last(trailing)) / length);
    Shape own(other.shape().begin(),
              other.shape().end() - std::min<int64_t>(trailing, other.rank()));
    own.emplace_back(1);
    mean = Apply(step->op, Reshape(mean, rows), Reshape(other, own));
  }
  return Reshape(Convert(mean * static_cast<double>(length), r.root().dtype()), r.root().shape());
}

}  // namespace

Rule SumThroughNormRule() {
  return {"sum-through-norm", {Op::kReduceSum}, SumThroughNorm, Numerics::kReorders};
}

}  // namespace opf
