#include <cmath>
#include <numbers>

#include "absl/strings/match.h"
#include "frontend/lowerings/families.h"

namespace opf {
namespace {

Expr IfNegative(Expr x, Expr negative, Expr otherwise) {
  return Where(Apply(Op::kLess, x, 0), negative, otherwise);
}

Expr Elu(Expr x, double alpha) { return IfNegative(x, Apply(Op::kExpm1, x) * alpha, x); }

Expr LeakyRelu(Expr x, double alpha) { return IfNegative(x, x * alpha, x); }

Expr ThresholdedRelu(Expr x, double alpha) {
  return Where(Apply(Op::kGreater, x, alpha), x, x.Literal(0));
}

Expr HardSigmoid(Expr x, double alpha, double beta) { return Clamp(x * alpha + beta, 0, 1); }

Expr Softsign(Expr x) { return x / (Apply(Op::kAbs, x) + 1); }

Expr Softplus(Expr x) {
  return Apply(Op::kRelu, x) + Apply(Op::kLog1p, Apply(Op::kExp, -Apply(Op::kAbs, x)));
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

Activation NamedActivation(const std::string& name, std::span<const double>& alphas,
                           std::span<const double>& betas) {
  const auto next = [](std::span<const double>& list, double fallback) {
    return list.empty() ? fallback : std::exchange(list, list.subspan(1))[0];
  };
  const auto unary = [&](Expr (*function)(Expr, double), double alpha) -> Activation {
    return [function, a = next(alphas, alpha)](Expr x) { return function(x, a); };
  };
  const auto binary = [&](Expr (*function)(Expr, double, double), double alpha,
                          double beta) -> Activation {
    return [function, a = next(alphas, alpha), b = next(betas, beta)](Expr x) {
      return function(x, a, b);
    };
  };
  const auto is = [&](std::string_view other) { return absl::EqualsIgnoreCase(name, other); };
  for (const Op op : {Op::kRelu, Op::kTanh, Op::kSigmoid}) {
    if (is(Info(op).name)) return [op](Expr x) { return Apply(op, x); };
  }
  if (is("Softsign")) return Softsign;
  if (is("Softplus")) return Softplus;
  if (is("LeakyRelu")) return unary(LeakyRelu, 0.01F);
  if (is("ThresholdedRelu")) return unary(ThresholdedRelu, 1);
  if (is("Elu")) return unary(Elu, 1);
  if (is("HardSigmoid")) return binary(HardSigmoid, 0.2F, 0.5);
  if (is("Clip")) return binary(Clamp, -HUGE_VAL, HUGE_VAL);
  if (is("Affine")) return binary([](Expr x, double a, double b) { return x * a + b; }, 1, 0);
  if (is("ScaledTanh")) {
    return binary([](Expr x, double a, double b) { return Apply(Op::kTanh, x * b) * a; }, 1, 1);
  }
  throw Unsupported("the activation ", Quoted(name), " is not supported");
}

Expr Gelu(Expr x) { return x * 0.5 * (Apply(Op::kErf, x * (1 / std::numbers::sqrt2)) + 1); }

void AddActivations(LoweringTable& table) {
  const auto add = [&](const std::string& name, Expr (*lower)(OnnxOp&, Expr)) {
    table.Add(name, Form::kWidened, [lower](OnnxOp& op) { return lower(op, op.input()); });
  };
  add("LeakyRelu", [](OnnxOp& op, Expr x) { return LeakyRelu(x, op.Float("alpha", 0.01F)); });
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
  add("ThresholdedRelu",
      [](OnnxOp& op, Expr x) { return ThresholdedRelu(x, op.Float("alpha", 1)); });
  add("HardSigmoid", [](OnnxOp& op, Expr x) {
    return HardSigmoid(x, op.Float("alpha", 0.2F), op.Float("beta", 0.5F));
  });
  add("HardSwish", [](OnnxOp&, Expr x) { return x * Clamp(x * (1.0 / 6) + 0.5, 0, 1); });
  add("Swish",
      [](OnnxOp& op, Expr x) { return x * Apply(Op::kSigmoid, x * op.Float("alpha", 1)); });
  add("Softplus", [](OnnxOp&, Expr x) { return Softplus(x); });
  add("Softsign", [](OnnxOp&, Expr x) { return Softsign(x); });
  add("Mish", [](OnnxOp&, Expr x) { return x * Apply(Op::kTanhSoftplus, x); });
  table.Add("Shrink", Form::kWidened, Shrink);
  table.Add("Gelu", Form::kComposite, GeluOp);
}

}  // namespace opf
