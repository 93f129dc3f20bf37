// A quantizer's result counts *steps* of its scale. These rules make less work of them.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "codegen/quantized/quantized.h"
#include "codegen/scalar/integer_ranges.h"
#include "codegen/scalar/scalarize.h"
#include "frontend/lowerings/quantization.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/walk.h"
#include "passes/linear/constant_checks.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

using namespace pattern;

constexpr int kMostDepth = 12;

bool IsOrdinaryScale(double scale) { return scale > 0x1p-100 && scale < 0x1p100; }

// f(x * s) = f(x) * s, for a positive s.
bool CommutesWithScale(const Node& node) {
  if (node.op == Op::kPad)
    return Exactly(0)(node.operands[1]) || Exactly(-HUGE_VAL)(node.operands[1]);
  return IsView(node.op) || node.op == Op::kRelu || node.op == Op::kReduceMax;
}

Replacement SameScale(Rewriter& r) {
  Value* x = nullptr;
  double scale = 0;
  if (r.root().dtype() != DType::kF32 ||
      !Is(Op::kRound, Is(Op::kDiv, Any(x), Number(scale)))(r.root()) || x->type != r.root()->type ||
      !IsOrdinaryScale(scale))
    return {};
  std::vector<const Node*> between;
  for (; CommutesWithScale(*x->producer); x = x->producer->operands[0])
    between.push_back(x->producer);
  Value* steps = nullptr;
  if (!Is(Op::kMul, From(Op::kCast, steps), Exactly(scale))(x) || steps->type != x->type) return {};
  const Value* integers = steps->producer->operands[0];
  if (!IsInteger(integers->dtype()) || LargestInteger(integers) > kExactInFp16) return {};
  for (const Node* node : between | std::views::reverse) {
    std::vector<Value*> operands = node->operands;
    operands[0] = steps;
    r.Absorb(node->result());
    steps = r.Emit(node->op, std::move(operands), node->attributes, node->result()->type);
  }
  // They are whole. A quantizer that rounds is one instruction all the same, and any other is not.
  return Apply(Op::kRound, r.Wrap(steps));
}

// A bound on the magnitude of its elements, which is finite only if none can be infinite or NaN.
double Bound(const Value* value, int depth = kMostDepth) {
  const Node& node = *value->producer;
  if (IsInteger(value->dtype())) return LargestInteger(value);
  if (value->constant() != nullptr) return LargestMagnitude(*value->constant());
  if (depth == 0) return HUGE_VAL;
  const auto of = [&](size_t operand) { return Bound(node.operands[operand], depth - 1); };
  double divisor = 0;
  double bound = HUGE_VAL;
  if (IsView(node.op) || node.op == Op::kRelu || node.op == Op::kCast || node.op == Op::kConvert) {
    bound = of(0);
  } else if (node.op == Op::kRound) {
    bound = of(0) + 1;
  } else if (node.op == Op::kAdd || node.op == Op::kSub || node.op == Op::kMin ||
             node.op == Op::kMax) {
    bound = of(0) + of(1);
  } else if (node.op == Op::kMul) {
    bound = of(0) * of(1);
  } else if (node.op == Op::kDiv && Number(divisor)(node.operands[1])) {
    bound = of(0) / std::abs(divisor);
  } else if (node.operands.size() == 2 &&
             (node.op == Op::kConv || (node.op == Op::kMatMul && node.matmul().alpha == 1))) {
    bound = of(0) * of(1) * static_cast<double>(ReductionLength(node));
  }
  return std::isfinite(RoundTo(value->dtype(), 2 * bound)) ? bound : HUGE_VAL;
}

bool FollowsCurve(const Value* x) {
  constexpr int kMostSteps = 10;
  return WalkProducers(x, kMostSteps, [](const Node& node) {
           if (node.op == Op::kErf || node.op == Op::kTanh || node.op == Op::kSigmoid ||
               node.op == Op::kGeluTanh || node.op == Op::kSqrt || node.op == Op::kExp)
             return Visit::kFound;
           return FollowIf(IsElementwise(node.op) && IsFloat(node.result()->dtype()));
         }).found != nullptr;
}

// A model's input or a pool's mean often lies exactly between two steps. What follows from a layer,
// a sum of other quantized values or a curve seldom does.
bool MayLieOnTies(const Value* x) {
  return !FollowsCurve(x) && (x->producer->op == Op::kCast || !std::isfinite(Bound(x)));
}

// In a 16-bit model, behind a curve whose own result is not rounded inside a kernel either.
Replacement QuantizeUnrounded(Rewriter& r) {
  Value* quotient = nullptr;
  if (r.root().dtype() != DType::kF32 || !IsHalf(r.operand(0).dtype()) ||
      !Is(Op::kCast, Is(Op::kCast, From(Op::kDiv, quotient)))(r.root()) ||
      quotient->type != r.root()->type || r.root()->users.size() != 1 ||
      !LeadsToQuantizer(r.root()) || !FollowsCurve(quotient))
    return {};
  return quotient;
}

Replacement ByReciprocal(Rewriter& r) {
  double scale = 0;
  const Expr x = r.operand(0);
  if (r.root().dtype() != DType::kF32 || !Number(scale)(r.operand(1)) ||
      x->type != r.root()->type || !IsOrdinaryScale(scale) || r.root()->users.size() != 1)
    return {};
  // Rounding the quotient to 16 bits hides the difference.
  const Node& user = *r.root()->users[0];
  const bool is_rounded = user.op == Op::kCast && IsHalf(user.result()->dtype());
  if (!LeadsToQuantizer(r.root()) || (!is_rounded && MayLieOnTies(x))) return {};
  return x * (1 / scale);
}

// Matches the bytes that saturate `steps` + `zero_point`.
bool IsQuantized(Value* bytes, Value*& steps, double& zero_point) {
  const double lowest = IsSigned(bytes->dtype()) ? -128 : 0;
  Value* sum = nullptr;
  if (!IsByte(bytes->dtype()) ||
      !Is(Op::kCast,
          Is(Op::kMin, Is(Op::kMax, Any(sum), Exactly(lowest)), Exactly(lowest + 255)))(bytes))
    return false;
  return Is(Op::kAdd, Any(steps), Number(zero_point))(sum) && steps->dtype() == DType::kF32 &&
         steps->type == sum->type;
}

Replacement QuantizeOnce(Rewriter& r) {
  Value* outer = nullptr;
  Value* bytes = nullptr;
  Value* inner = nullptr;
  double zero_point = 0;
  double inner_zero_point = 0;
  if (!IsQuantized(r.root(), outer, zero_point)) return {};
  if (outer->producer->op != Op::kRound) return {};
  outer = outer->producer->operands[0];
  const bool has_relu = outer->producer->op == Op::kRelu;
  const auto centered = Is(Op::kCast, Is(Op::kSub, Is(Op::kCast, Any(bytes)), Exactly(zero_point)));
  if (!centered(has_relu ? outer->producer->operands[0] : outer) || bytes->type != r.root()->type)
    return {};
  if (!has_relu) return bytes;
  // A NaN becomes the byte 0, which the ReLU would raise to a positive zero point.
  if (!IsQuantized(bytes, inner, inner_zero_point) || inner_zero_point != zero_point ||
      inner->producer->op != Op::kRound || (zero_point > 0 && !std::isfinite(Bound(inner))))
    return {};
  r.Absorb(bytes);
  r.Absorb(outer);
  const Expr steps = Apply(Op::kRound, Apply(Op::kRelu, r.Wrap(inner->producer->operands[0])));
  return Saturate(steps + zero_point, bytes->dtype());
}

}  // namespace

bool LeadsToQuantizer(const Value* value) {
  constexpr int kMostSteps = 6;
  return WalkUsers(value, kMostSteps, [](const Node& node) {
           if (node.op == Op::kRound || node.op == Op::kToE4m3) return Visit::kFound;
           const bool has_constant =
               node.operands.size() == 2 && node.operands[1]->constant() != nullptr;
           return FollowIf(node.op == Op::kCast || node.op == Op::kConvert || node.op == Op::kDiv ||
                           (node.op == Op::kAdd && has_constant));
         }).found != nullptr;
}

Rule QuantizeUnroundedRule() {
  return {"quantize-unrounded", {Op::kCast}, QuantizeUnrounded, Numerics::kReorders};
}

Rule SameScaleRule() { return {"same-scale", {Op::kRound}, SameScale}; }

Rule QuantizeByReciprocalRule() {
  return {"quantize-by-reciprocal", {Op::kDiv}, ByReciprocal, Numerics::kReorders};
}

Rule QuantizeOnceRule() { return {"quantize-once", {Op::kCast}, QuantizeOnce}; }

void ShareCenteredBytes(Graph& graph) {
  for (Node& narrowing : graph.nodes()) {
    if (narrowing.op != Op::kCast || !IsByte(narrowing.result()->dtype())) continue;
    Value* centered = narrowing.operands[0];
    if (centered->producer->op != Op::kSub || centered->dtype() != DType::kI32 ||
        centered->users.size() == 1 || !FitsIn(centered, narrowing.result()->dtype()))
      continue;
    const std::vector<Node*> users = centered->users;
    for (Node* user : users) {
      if (user->op != Op::kCast || IsByte(user->result()->dtype())) continue;
      Graph::SetOperand(*user, 0, narrowing.result());
    }
  }
  graph.Sort();
}

}  // namespace opf
