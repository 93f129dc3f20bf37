#include <numbers>

#include "ir/onnx/lowerings/families.h"

namespace opf {
namespace {

Expr IfNegative(Expr x, Expr negative, Expr otherwise) {
  return Where(Apply(Op::kLess, x, 0), negative, otherwise);
}

Expr Elu(Expr x, double alpha) { return IfNegative(x, Apply(Op::kExpm1, x) * alpha, x); }

Expr Softplus(Expr x) {
  return Apply(Op::kRelu, x) + Apply(Op::kLog1p, Apply(Op::kExp, -Apply(Op::kAbs, x)));
}

// tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2). From x = 20 it is 1, even in fp64.
Expr Mish(Expr x) {
  const Expr e = Apply(Op::kExp, Apply(Op::kMin, x, 20));
  const Expr n = e * (e + 2);
  return x * (n * Apply(Op::kReciprocal, n + 2));
}

Expr Shrink(OnnxOp& op) {
  const Expr x = Cast(op.input(), IsFloat(op.input().dtype()) ? op.input().dtype() : DType::kF64);
  const double bias = op.Float("bias", 0);
  const double limit = op.Float("lambd", 0.5F);
  const Expr upper = Where(Apply(Op::kGreater, x, limit), x - bias, x.Literal(0));
  return Cast(Where(Apply(Op::kLess, x, -limit), x + bias, upper), op.input().dtype());
}

Expr GeluOp(OnnxOp& op) {
  const Expr x = op.input();
  // One primitive, so that a library's epilogue can take it.
  if (op.String("approximate", "none") == "tanh") return Apply(Op::kGeluTanh, x);
  return Convert(Gelu(Convert(x, Widened(x.dtype()))), x.dtype());
}

}  // namespace

Expr Gelu(Expr x) { return x * 0.5 * (Apply(Op::kErf, x * (1 / std::numbers::sqrt2)) + 1); }

void AddActivations(LoweringTable& table) {
  const auto add = [&](const std::string& name, Expr (*lower)(OnnxOp&, Expr)) {
    table.Add(name, Form::kWidened, [lower](OnnxOp& op) { return lower(op, op.input()); });
  };
  add("LeakyRelu",
      [](OnnxOp& op, Expr x) { return IfNegative(x, x * op.Float("alpha", 0.01F), x); });
  add("PRelu", [](OnnxOp& op, Expr x) { return IfNegative(x, x * op.input(1), x); });
  add("Elu", [](OnnxOp& op, Expr x) { return Elu(x, op.Float("alpha", 1)); });
  add("Selu", [](OnnxOp& op, Expr x) {
    return Elu(x, op.Float("alpha", 1.67326319217681884765625F)) *
           op.Float("gamma", 1.05070102214813232421875F);
  });
  add("Celu", [](OnnxOp& op, Expr x) {
    const double alpha = op.Float("alpha", 1);
    return Apply(Op::kRelu, x) + Apply(Op::kMin, Apply(Op::kExpm1, x / alpha) * alpha, 0);
  });
  add("ThresholdedRelu", [](OnnxOp& op, Expr x) {
    return Where(Apply(Op::kGreater, x, op.Float("alpha", 1)), x, x.Literal(0));
  });
  add("HardSigmoid", [](OnnxOp& op, Expr x) {
    return Clamp(x * op.Float("alpha", 0.2F) + op.Float("beta", 0.5F), 0, 1);
  });
  add("HardSwish", [](OnnxOp&, Expr x) { return x * Clamp(x * (1.0 / 6) + 0.5, 0, 1); });
  add("Swish",
      [](OnnxOp& op, Expr x) { return x * Apply(Op::kSigmoid, x * op.Float("alpha", 1)); });
  add("Softplus", [](OnnxOp&, Expr x) { return Softplus(x); });
  add("Softsign", [](OnnxOp&, Expr x) { return x / (Apply(Op::kAbs, x) + 1); });
  add("Mish", [](OnnxOp&, Expr x) { return Mish(x); });
  table.Add("Shrink", Form::kWidened, Shrink);
  table.Add("Gelu", Form::kComposite, GeluOp);
}

}  // namespace opf
