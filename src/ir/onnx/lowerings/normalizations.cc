#include "ir/onnx/lowerings/families.h"

namespace opf {
namespace {

double Epsilon(OnnxOp& op) { return op.Float("epsilon", 1e-5F); }

Expr InverseRootMeanSquare(Expr x, const Ints& axes, double epsilon) {
  return Apply(Op::kReciprocal, Apply(Op::kSqrt, Mean(x * x, axes) + epsilon));
}

// Input `index` of `op`, which holds one value for each channel of its first input.
Expr PerChannel(OnnxOp& op, int index) {
  const Expr x = op.input();
  const Expr values = Convert(op.input(index), x.dtype());
  // Opset 7's BatchNormalization may give a value for each position as well.
  if (values.rank() > 1 || x.rank() == 1) return values;
  return AlongAxis(values, 1, x.rank());
}

Results BatchNormalization(OnnxOp& op) {
  const Expr x = op.input();
  if (op.Flag("training_mode") || op.has_output(1)) {
    throw Unsupported("training mode is not supported");
  }
  const Expr scale = PerChannel(op, 1) / Apply(Op::kSqrt, PerChannel(op, 4) + Epsilon(op));
  return (x - PerChannel(op, 3)) * scale + PerChannel(op, 2);
}

Expr InstanceNormalization(OnnxOp& op) {
  const Expr x = op.input();
  return Standardize(x, Range(2, x.rank()), Epsilon(op)) * PerChannel(op, 1) + PerChannel(op, 2);
}

Expr GroupNormalization(OnnxOp& op) {
  const Expr x = op.input();
  const int64_t groups = op.Int("num_groups");
  const Dim size = FloorDiv(x.dim(1), groups) * Product(std::span(x.shape()).subspan(2));
  const Expr grouped = Standardize(Reshape(x, {x.dim(0), groups, size}), {2}, Epsilon(op));
  if (op.opset() >= 21) return Reshape(grouped, x.shape()) * PerChannel(op, 1) + PerChannel(op, 2);
  return Reshape(grouped * AlongAxis(op.input(1), 1, 3) + AlongAxis(op.input(2), 1, 3), x.shape());
}

Ints TrailingAxes(OnnxOp& op) {
  return Range(op.input().Axis(op.Int("axis", -1)), op.input().rank());
}

// It widens by itself, because its statistics keep a type of their own.
Results LayerNormalization(OnnxOp& op) {
  const DType narrow = op.input().dtype();
  const auto input = [&](int index) { return Convert(op.input(index), Widened(narrow)); };
  const Expr x = input(0);
  const Ints axes = TrailingAxes(op);
  const Expr mean = Mean(x, axes);
  const Expr centered = x - mean;
  const Expr inverse = InverseRootMeanSquare(centered, axes, Epsilon(op));
  Expr y = centered * inverse * input(1);
  if (op.has_input(2)) y = y + input(2);
  const auto stash = static_cast<DType>(op.Int("stash_type", 1));
  return {Convert(y, narrow), Convert(mean, stash), Convert(inverse, stash)};
}

Expr RmsNormalization(OnnxOp& op) {
  const Expr x = Convert(op.input(0), Widened(op.input(0).dtype()));
  const Expr y = x * InverseRootMeanSquare(x, TrailingAxes(op), Epsilon(op));
  return Convert(y * Convert(op.input(1), x.dtype()), op.input(1).dtype());
}

}  // namespace

Expr Standardize(Expr x, const Ints& axes, double epsilon) {
  const Expr centered = x - Mean(x, axes);
  return centered * InverseRootMeanSquare(centered, axes, epsilon);
}

void AddNormalizations(LoweringTable& table) {
  table.Add("BatchNormalization", Form::kWidened, BatchNormalization);
  table.Add("InstanceNormalization", Form::kWidened, InstanceNormalization);
  table.Add("GroupNormalization", Form::kWidened, GroupNormalization);
  table.Add("LayerNormalization", Form::kComposite, LayerNormalization);
  table.Add("RMSNormalization", Form::kComposite, RmsNormalization);
}

}  // namespace opf
