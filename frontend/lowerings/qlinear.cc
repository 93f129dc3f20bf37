// ONNX Runtime's operators from 8-bit tensors to 8-bit tensors. An operand is three inputs: its
// values, its scale and its zero point. Each operator rounds where ONNX Runtime's kernel does.
#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

Expr ScaleAt(OnnxOp& op, int index) { return Real(Reshape(op.input(index), {})); }

Expr ZeroPointAt(OnnxOp& op, int index, DType dtype) {
  if (dtype != DType::kU8 && dtype != DType::kI8)
    throw InvalidInput("it takes u8 or i8 tensors, not ", dtype);
  return op.has_input(index) ? Reshape(op.input(index), {}) : op.builder().Scalar(dtype, 0);
}

// The operand from input `first` on, in units of its scale.
Expr StepsAt(OnnxOp& op, int first, DType dtype) {
  const Expr x = op.input(first);
  return Cast(x, dtype) - Cast(ZeroPointAt(op, first + 2, x.dtype()), dtype);
}

Expr OperandAt(OnnxOp& op, int first) {
  return Dequantized(op, op.input(first), first + 1, first + 2);
}

// Quantizes by the inputs `scale` and `scale + 1`.
Expr Requantized(OnnxOp& op, Expr y, int scale, DType dtype) {
  return Quantize(y / ScaleAt(op, scale), ZeroPointAt(op, scale + 1, dtype));
}

// Unlike QuantizeLinear, this breaks ties after it has added the zero point.
Expr RoundWithZeroPoint(OnnxOp& op, Expr steps, int zero_point) {
  const Expr zero = ZeroPointAt(op, zero_point, op.input().dtype());
  return Saturate(Apply(Op::kRound, steps + Cast(zero, steps.dtype())), zero.dtype());
}

Expr QLinearAdd(OnnxOp& op) {
  const auto term = [&](int first) {
    const Expr ratio = ScaleAt(op, first + 1) / ScaleAt(op, 6);
    return StepsAt(op, first, ratio.dtype()) * ratio;
  };
  return RoundWithZeroPoint(op, term(0) + term(3), 7);
}

Expr QLinearMul(OnnxOp& op) {
  const Expr ratio = ScaleAt(op, 1) * ScaleAt(op, 4) / ScaleAt(op, 6);
  return RoundWithZeroPoint(
      op, StepsAt(op, 0, ratio.dtype()) * StepsAt(op, 3, ratio.dtype()) * ratio, 7);
}

Expr QLinearSigmoid(OnnxOp& op) {
  return Requantized(op, Apply(Op::kSigmoid, OperandAt(op, 0)), 3, op.input().dtype());
}

Expr QLinearLeakyRelu(OnnxOp& op) {
  const Expr x = OperandAt(op, 0);
  const Expr y = Where(Apply(Op::kLess, x, 0), x * op.Float("alpha", 0.01F), x);
  return Requantized(op, y, 3, op.input().dtype());
}

// The result has a whole number of steps from 0 to 1.
Expr QLinearSoftmax(OnnxOp& op) {
  const Expr x = OperandAt(op, 0);
  const int64_t axis = x.Axis(op.Int("axis", -1));
  const Expr y = Softmax(x, op.Int("opset") < 13 ? Range(axis, x.rank()) : Ints{axis});
  const Expr steps = Apply(Op::kFloor, Apply(Op::kReciprocal, ScaleAt(op, 3)));
  return Quantize(y * steps, ZeroPointAt(op, 4, op.input().dtype()));
}

Expr QLinearConcat(OnnxOp& op) {
  if (op.input_count() < 5 || op.input_count() % 3 != 2)
    throw InvalidInput("it needs values, a scale and a zero point for each part");
  std::vector<Expr> parts;
  for (int first = 2; first < op.input_count(); first += 3)
    parts.push_back(Requantized(op, OperandAt(op, first), 0, op.input(first).dtype()));
  return Concat(parts, op.Int("axis"));
}

Expr QLinearWhere(OnnxOp& op) {
  return Requantized(op, Where(op.input(), OperandAt(op, 1), OperandAt(op, 4)), 7,
                     op.input(1).dtype());
}

Expr ChannelsFirst(OnnxOp& op, Expr x) { return op.Flag("channels_last") ? MoveAxis(x, -1, 1) : x; }
Expr ChannelsAsGiven(OnnxOp& op, Expr y) {
  return op.Flag("channels_last") ? MoveAxis(y, 1, -1) : y;
}

Expr QLinearGlobalAveragePool(OnnxOp& op) {
  const Expr x = ChannelsFirst(op, StepsAt(op, 0, DType::kI32));
  if (x.rank() < 3) throw InvalidInput(op.input()->type, " has no spatial axis");
  const Expr scale = ScaleAt(op, 1);
  const Expr count = Cast(op.builder().Size(Product(DimsOf(x, 2))), scale.dtype());
  const Expr steps =
      Cast(Sum(x, Range(2, x.rank())), scale.dtype()) * (scale / (ScaleAt(op, 3) * count));
  return ChannelsAsGiven(op, Quantize(steps, ZeroPointAt(op, 4, op.input().dtype())));
}

Expr QLinearAveragePool(OnnxOp& op) {
  const Expr y = AverageWindows(op, ChannelsFirst(op, OperandAt(op, 0)));
  return ChannelsAsGiven(op, RoundWithZeroPoint(op, y / ScaleAt(op, 3), 4));
}

}  // namespace

void AddQLinear(LoweringTable& table) {
  const auto add = [&](std::string_view name, Expr (*lower)(OnnxOp&)) {
    table.Add(absl::StrCat("com.microsoft.QLinear", name), Form::kComposite, lower);
  };
  add("Add", QLinearAdd);
  add("Mul", QLinearMul);
  add("Sigmoid", QLinearSigmoid);
  add("LeakyRelu", QLinearLeakyRelu);
  add("Softmax", QLinearSoftmax);
  add("Concat", QLinearConcat);
  add("Where", QLinearWhere);
  add("GlobalAveragePool", QLinearGlobalAveragePool);
  add("AveragePool", QLinearAveragePool);
}

}  // namespace opf
