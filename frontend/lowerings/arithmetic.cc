#include <cmath>
#include <limits>

#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

Expr Accumulate(Op op, const std::vector<Expr>& values) {
  Expr total = values.at(0);
  for (size_t i = 1; i < values.size(); ++i) total = Apply(op, total, values[i]);
  return total;
}

Expr Pow(OnnxOp& op) {
  const Expr base = op.input(0);
  const Expr exponent = op.input(1);
  if (const Tensor* known = exponent->constant(); known != nullptr && known->elements() == 1) {
    const auto power = known->At<double>(0);
    const Shape shape = Broadcast(base.shape(), exponent.shape());
    if (power == 1) return Reshape(base, shape);
    if (power == 2) return Reshape(base * base, shape);
    if (power == 3) return Reshape(base * base * base, shape);
  }
  if (IsFloat(exponent.dtype()) && !IsFloat(base.dtype())) {
    return Cast(Apply(Op::kPow, Cast(base, DType::kF64), Cast(exponent, DType::kF64)),
                base.dtype());
  }
  return Apply(Op::kPow, base, Cast(exponent, base.dtype()));
}

Expr Mod(OnnxOp& op) {
  const Expr divisor = op.input(1);
  if (op.Flag("fmod")) return Apply(Op::kFMod, op.input(0), divisor);
  if (!IsFloat(divisor.dtype())) return Apply(Op::kMod, op.input(0), divisor);
  // The result takes the divisor's sign, even when it is zero.
  const Expr rest = Apply(Op::kFMod, op.input(0), divisor);
  const Expr negative = Apply(Op::kLess, divisor, 0);
  return Where(Apply(Op::kEqual, rest, 0), Where(negative, rest.Literal(-0.0), rest.Literal(0)),
               Where(Apply(Op::kXor, Apply(Op::kLess, rest, 0), negative), rest + divisor, rest));
}

Expr BitShift(OnnxOp& op) {
  const Expr x = op.input(0);
  const Expr amount = op.input(1);
  if (op.Choice("direction", {"RIGHT", "LEFT"}) == "LEFT") return Apply(Op::kShiftLeft, x, amount);
  if (!IsSigned(x.dtype())) return Apply(Op::kShiftRight, x, amount);
  // An amount out of range leaves only the sign.
  const Expr most = x.Literal(BitWidth(x.dtype()) - 1);
  return Apply(Op::kShiftRight, x,
               Where(Apply(Op::kLess, amount, 0), most, Apply(Op::kMin, amount, most)));
}

Expr IsInf(OnnxOp& op) {
  const Expr x = op.input();
  const double infinity = std::numeric_limits<double>::infinity();
  const double never = std::numeric_limits<double>::quiet_NaN();
  return Apply(Op::kOr, Apply(Op::kEqual, x, op.Flag("detect_positive", true) ? infinity : never),
               Apply(Op::kEqual, x, op.Flag("detect_negative", true) ? -infinity : never));
}

Expr Clip(OnnxOp& op) {
  Expr x = op.input();
  if (op.Has("min")) x = Apply(Op::kMax, x, op.Float("min", 0));
  if (op.Has("max")) x = Apply(Op::kMin, x, op.Float("max", 0));
  if (op.has_input(1)) x = Apply(Op::kMax, x, Reshape(op.input(1), {}));
  if (op.has_input(2)) x = Apply(Op::kMin, x, Reshape(op.input(2), {}));
  return x;
}

Expr CastTo(OnnxOp& op, DType dtype) {
  const std::optional<DType> narrow = op.narrow().result;
  return narrow ? CastToNarrow(op, op.input(), *narrow) : Cast(op.input(), dtype);
}

Expr LowerBitCast(OnnxOp& op) {
  const DType from = op.input().dtype();
  const auto to = static_cast<DType>(op.Int("to"));
  if (!IsComputable(to)) throw Unsupported("the type ", to, " is not supported");
  if (BitWidth(from) != BitWidth(to)) throw InvalidInput(from, " and ", to, " differ in width");
  return BitCast(op.input(), {to, op.input().shape()});
}

}  // namespace

Expr Clamp(Expr x, double low, double high) {
  return Apply(Op::kMin, Apply(Op::kMax, x, low), high);
}

void AddArithmetic(LoweringTable& table) {
  for (const OpInfo& info : AllOps()) {
    if (!info.onnx) continue;
    table.Add(std::string(info.name), Form::kPrimitive, [&info](OnnxOp& op) {
      const std::vector<Expr> operands = op.inputs();
      return op.builder().Emit(info.op, {operands.begin(), operands.end()});
    });
  }
  table.Add("Cast", Form::kPrimitive,
            [](OnnxOp& op) { return CastTo(op, static_cast<DType>(op.Int("to"))); });
  table.Add("CastLike", Form::kPrimitive,
            [](OnnxOp& op) { return CastTo(op, op.input(1).dtype()); });
  table.Add("BitCast", Form::kComposite, LowerBitCast);
  table.Add("Max", Form::kComposite, [](OnnxOp& op) { return Accumulate(Op::kMax, op.inputs()); });
  table.Add("Min", Form::kComposite, [](OnnxOp& op) { return Accumulate(Op::kMin, op.inputs()); });
  table.Add("Sum", Form::kWidened, [](OnnxOp& op) { return Accumulate(Op::kAdd, op.inputs()); });
  table.Add("Mean", Form::kWidened,
            [](OnnxOp& op) { return Accumulate(Op::kAdd, op.inputs()) / op.input_count(); });
  table.Add("BitShift", Form::kComposite, BitShift);
  table.Add("Pow", Form::kWidened, Pow);
  table.Add("Mod", Form::kComposite, Mod);
  table.Add("IsInf", Form::kComposite, IsInf);
  table.Add("Clip", Form::kComposite, Clip);
}

}  // namespace opf
