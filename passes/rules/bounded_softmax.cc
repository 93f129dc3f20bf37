// A softmax subtracts each row's maximum only to keep the exponentials in range. Behind a clip, a
// tanh or a sigmoid they already are, which saves a pass over the row.
#include <algorithm>
#include <cmath>

#include "ir/graph/walk.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

constexpr int kMostSteps = 12;

// Of the elements that are not NaN, up to rounding.
struct Interval {
  double least = -HUGE_VAL, most = HUGE_VAL;
};

Interval IntervalOf(Value* value, int steps) {
  const Node& node = *value->producer;
  if (steps == 0 || !IsFloat(value->dtype())) return {};
  const auto of_operand = [&](size_t side) { return IntervalOf(node.operands[side], steps - 1); };
  if (node.op == Op::kTanh) return {-1, 1};
  if (node.op == Op::kSigmoid) return {0, 1};
  if (IsView(node.op) || node.op == Op::kConvert) return of_operand(0);
  double number = 0;
  const bool has_number = node.operands.size() == 2 && Number(number)(node.operands[1]);
  if ((node.op != Op::kRelu && !has_number) || !std::isfinite(number)) return {};
  const auto [least, most] = of_operand(0);
  switch (node.op) {
    case Op::kRelu:
    case Op::kMax: return {std::max(least, number), std::max(most, number)};
    case Op::kMin: return {std::min(least, number), std::min(most, number)};
    case Op::kAdd: return {least + number, most + number};
    case Op::kMul: return number > 0 ? Interval{least * number, most * number} : Interval{};
    default: return {};
  }
}

// Attention finds the maximum on its way, and is recognized by it.
bool WeighsValues(const Value* probabilities) {
  return !WalkUsers(probabilities, kMostSteps, [](const Node& node) {
            return node.op == Op::kMatMul ? Visit::kFound
                                          : FollowIf(IsView(node.op) || IsElementwise(node.op));
          }).found_none();
}

Replacement DropMaximum(Rewriter& r) {
  // The sum of any row then stays far from the ends of fp32's range.
  constexpr double kMostMagnitude = 32;
  Value* x = nullptr;
  Value* terms = nullptr;
  Value* maximum = nullptr;
  Value* sum = nullptr;
  const auto exponential = Is(Op::kExp, Is(Op::kSub, Any(x), From(Op::kReduceMax, maximum)));
  if (r.root().dtype() != DType::kF32 ||
      !Is(Op::kMul, Named(terms, exponential),
          Is(Op::kReciprocal, From(Op::kReduceSum, sum)))(r.root()))
    return {};
  const Ints& axes = sum->producer->reduce().axes;
  if (sum->producer->operands[0] != terms || maximum->producer->operands[0] != x ||
      maximum->producer->reduce().axes != axes || terms->users.size() != 2)
    return {};
  const auto [least, most] = IntervalOf(x, kMostSteps);
  if (least < -kMostMagnitude || most > kMostMagnitude || WeighsValues(r.root())) return {};
  const Expr unshifted = Apply(Op::kExp, r.Wrap(x));
  return unshifted * Apply(Op::kReciprocal, Reduce(Op::kReduceSum, unshifted, axes));
}

}  // namespace

Rule BoundedSoftmaxRule() {
  return {"bounded-softmax", {Op::kMul}, DropMaximum, Numerics::kReorders};
}

}  // namespace opf
