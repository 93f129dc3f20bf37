// A quantizer's result counts *steps* of its scale. These rules make less work of them.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "codegen/quantized/quantized.h"
#include "codegen/scalar/integer_ranges.h"
#include "codegen/scalar/scalarize.h"
#include "ir/eval/evaluator.h"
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
  return steps;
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

// Only where Bound holds, behind layers and sums of other quantized values. A model's input or a
// pool's mean often lies exactly between two steps.
Replacement ByReciprocal(Rewriter& r) {
  Value* x = nullptr;
  double scale = 0;
  if (r.root().dtype() != DType::kF32 ||
      !Is(Op::kRound, Is(Op::kDiv, Any(x), Number(scale)))(r.root()) || x->type != r.root()->type ||
      !IsOrdinaryScale(scale) || x->producer->op == Op::kCast || !std::isfinite(Bound(r.root())))
    return {};
  return Apply(Op::kRound, r.Wrap(x) * (1 / scale));
}

bool IsWhole(const Value* value) {
  const Node& node = *value->producer;
  double number = 0;
  if (Number(number)(node.result())) return number == std::round(number);
  if (node.op == Op::kRound || IsInteger(value->dtype())) return true;
  const bool keeps_whole = IsView(node.op) || node.op == Op::kRelu || node.op == Op::kCast ||
                           node.op == Op::kConvert || node.op == Op::kAdd || node.op == Op::kSub ||
                           node.op == Op::kMin || node.op == Op::kMax;
  return keeps_whole && std::ranges::all_of(node.operands, IsWhole);
}

// For float(int32(quantized) - zero point): the clamped floats that were quantized, if those are
// the same numbers.
Value* StepsBehind(Value* value, double& zero_point) {
  Value* quantized = nullptr;
  const auto widened = Is(Op::kCast, From(Op::kCast, quantized));
  if (!IsFloat(value->dtype()) ||
      !(Is(Op::kCast, Is(Op::kSub, widened, Number(zero_point)))(value) ||
        Is(Op::kCast, widened)(value)))
    return nullptr;
  const DType dtype = quantized->dtype();
  if (value->producer->operands[0]->dtype() != DType::kI32 || !IsInteger(dtype) ||
      ByteWidth(dtype) != 1 || quantized->shape() != value->shape() || std::abs(zero_point) > 255)
    return nullptr;
  const auto limit = [&](Op reduce) {
    return Exactly(ReduceIdentity(reduce, dtype).At<double>(0));
  };
  Value* clamped = quantized->producer->operands[0];
  Value* steps = nullptr;
  const bool are_same = clamped->dtype() == DType::kF32 &&
                        Is(Op::kMin, Is(Op::kMax, Any(steps), limit(Op::kReduceMax)),
                           limit(Op::kReduceMin))(clamped) &&
                        std::isfinite(Bound(steps)) && IsWhole(steps);
  return are_same ? clamped : nullptr;
}

}  // namespace

Rule SameScaleRule() { return {"same-scale", {Op::kRound}, SameScale}; }

Rule QuantizeByReciprocalRule() {
  return {"quantize-by-reciprocal", {Op::kRound}, ByReciprocal, Numerics::kReorders};
}

void KeepStepsAsHalves(Graph& graph, PassContext& context) {
  std::vector<Node*> casts;
  for (Node& node : graph.nodes()) {
    if (node.op == Op::kCast) casts.push_back(&node);
  }
  // From the last, since the integers before one are what bounds it.
  for (Node* cast : casts | std::views::reverse) {
    double zero_point = 0;
    Value* steps = StepsBehind(cast->result(), zero_point);
    if (steps == nullptr || !context.Decide(step::kStepsAsHalves, cast->origins)) continue;
    Builder builder(graph, *cast, cast->origins);
    const Expr centered = zero_point == 0 ? builder.Wrap(steps) : builder.Wrap(steps) - zero_point;
    const Expr halves = Convert(centered, DType::kF16);
    const DType dtype = cast->result()->dtype();
    Graph::ReplaceUses(cast->result(),
                       dtype == DType::kF32 ? Convert(halves, dtype) : Cast(halves, dtype));
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
