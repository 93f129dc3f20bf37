// Activations that are cheaper as a whole than in the steps that exporters write.
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

// Looks through changes of the stored type, which need not round.
Value* Unconverted(Value* value) {
  while (value->producer->op == Op::kConvert) value = value->producer->operands[0];
  return value;
}

// The x of relu(x) + log1p(exp(-|x|)).
Value* SoftplusOperand(Value* value) {
  Value* x = nullptr;
  Value* same = nullptr;
  const auto tail = Is(Op::kLog1p, Is(Op::kExp, Is(Op::kNeg, Is(Op::kAbs, Any(same)))));
  return Is(Op::kAdd, Is(Op::kRelu, Any(x)), tail)(Unconverted(value)) && x == same ? x : nullptr;
}

// where(x > c, x, softplus(x)) = softplus(x), if from c on fp32 cannot tell them apart
Replacement DropSoftplusThreshold(Rewriter& r) {
  constexpr double kLeastThreshold = 17;
  Value* compared = nullptr;
  double threshold = 0;
  Value* x = SoftplusOperand(r.operand(2));
  if (x == nullptr || x->dtype() != DType::kF32 || r.operand(2)->type != r.root()->type ||
      !Is(Op::kGreater, Any(compared), Number(threshold))(r.operand(0)) ||
      !(threshold >= kLeastThreshold) || compared != r.operand(1) ||
      Unconverted(compared) != Unconverted(x)) {
    return {};
  }
  r.Absorb(r.operand(0));
  return r.operand(2);
}

Replacement MergeTanhSoftplus(Rewriter& r) {
  Value* x = SoftplusOperand(r.operand(0));
  if (x == nullptr || r.options().portable) return {};
  r.Absorb(r.operand(0));
  return Convert(Apply(Op::kTanhSoftplus, r.Wrap(x)), r.root().dtype());
}

}  // namespace

std::vector<Rule> ActivationRules() {
  return {
      {"drop-softplus-threshold", {Op::kWhere}, DropSoftplusThreshold},
      {"merge-tanh-softplus", {Op::kTanh}, MergeTanhSoftplus, Numerics::kReorders},
  };
}

}  // namespace opf
