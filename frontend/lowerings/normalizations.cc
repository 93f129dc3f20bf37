#include "frontend/lowerings/families.h"

namespace opf {
namespace {

double Epsilon(OnnxOp& op) { return op.Float("epsilon", 1e-5F); }

// Input `index` of `op`, which holds one value for each channel of its first input.
Expr PerChannel(OnnxOp& op, int index) {
  const Expr x = op.input();
  const Expr values = Convert(op.input(index), Widened(x.dtype()));
  // Opset 7's BatchNormalization may give a value for each position as well.
  if (values.rank() > 1 || x.rank() == 1) return values;
  return AlongAxis(Reshape(values, {x.dim(1)}), 1, x.rank());
}

// It widens by itself, because its running statistics keep a type of their own.
Results BatchNormalization(OnnxOp& op) {
  const Expr x = Convert(op.input(), Widened(op.input().dtype()));
  const auto normalize = [&](Expr mean, Expr variance) {
    const Expr scale = PerChannel(op, 1) / Apply(Op::kSqrt, variance + Epsilon(op));
    return Convert((x - mean) * scale + PerChannel(op, 2), op.input().dtype());
  };
  if (!op.Flag("training_mode")) return normalize(PerChannel(op, 3), PerChannel(op, 4));
  Ints axes = Range(0, x.rank());
  std::erase(axes, 1);
  const Expr mean = Mean(x, axes);
  const Expr variance = Mean((x - mean) * (x - mean), axes);
  const auto running = [&](int index, Expr current) {
    const double momentum = op.Float("momentum", 0.9F);
    const Expr blend = PerChannel(op, index) * momentum + current * (1 - momentum);
    return Convert(Reshape(blend, op.input(index).shape()), op.input(index).dtype());
  };
  return {normalize(mean, variance), running(3, mean), running(4, variance)};
}

Expr InstanceNormalization(OnnxOp& op) {
  const Expr x = op.input();
  return Standardize(x, Range(2, x.rank()), Epsilon(op)) * PerChannel(op, 1) + PerChannel(op, 2);
}

Expr GroupNormalization(OnnxOp& op) {
  const Expr x = op.input();
  const int64_t groups = op.Positive("num_groups");
  const Dim size = DivideEvenly(x.dim(1), groups, "channels") * Product(DimsOf(x, 2));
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

Expr LocalResponseNormalization(OnnxOp& op) {
  const Expr x = op.input();
  const int64_t size = op.Positive("size");
  const Expr squares = PadAxis(x * x, 1, (size - 1) / 2, size / 2, x.Literal(0));
  const Expr mean = Squeeze(Mean(Window(squares, {{1, x.dim(1), size}}), {-1}), {-1});
  return x / Apply(Op::kPow, mean * op.Float("alpha", 1e-4F) + op.Float("bias", 1),
                   op.Float("beta", 0.75F));
}

Expr LpNormalization(OnnxOp& op) {
  const Expr x = op.input();
  const Ints axes = {op.Int("axis", -1)};
  const int64_t p = op.Int("p", 2);
  if (p != 1 && p != 2) throw InvalidInput("its p is ", p, ", expected 1 or 2");
  const Expr norm = p == 1 ? Sum(Apply(Op::kAbs, x), axes) : Apply(Op::kSqrt, Sum(x * x, axes));
  return Where(Apply(Op::kEqual, norm, 0), x.Literal(0), x / norm);
}

Expr MeanVarianceNormalization(OnnxOp& op) {
  const Ints axes = op.IntList("axes", {0, 2, 3});
  const Expr centered = op.input() - Mean(op.input(), axes);
  return centered / (Apply(Op::kSqrt, Mean(centered * centered, axes)) + 1e-9);
}

}  // namespace

Expr InverseRootMeanSquare(Expr x, const Ints& axes, double epsilon) {
  return Apply(Op::kReciprocal, Apply(Op::kSqrt, Mean(x * x, axes) + epsilon));
}

Expr Standardize(Expr x, const Ints& axes, double epsilon) {
  const Expr centered = x - Mean(x, axes);
  return centered * InverseRootMeanSquare(centered, axes, epsilon);
}

void AddNormalizations(LoweringTable& table) {
  table.Add("BatchNormalization", Form::kComposite, BatchNormalization);
  table.Add("InstanceNormalization", Form::kWidened, InstanceNormalization);
  table.Add("GroupNormalization", Form::kWidened, GroupNormalization);
  table.Add("LayerNormalization", Form::kComposite, LayerNormalization);
  table.Add("RMSNormalization", Form::kComposite, RmsNormalization);
  // ONNX Runtime's earlier name for it, which it writes into the standard domain.
  table.Add("SimplifiedLayerNormalization", Form::kComposite, RmsNormalization);
  table.Add("LRN", Form::kWidened, LocalResponseNormalization);
  table.Add("LpNormalization", Form::kWidened, LpNormalization);
  table.Add("MeanVarianceNormalization", Form::kWidened, MeanVarianceNormalization);
}

}  // namespace opf
