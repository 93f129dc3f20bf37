#include "frontend/lowerings/families.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

bool IsSingle(Expr x) { return Product(x.shape()) == 1; }

Expr Real(Expr x) { return Cast(x, IsFloat(x.dtype()) ? Widened(x.dtype()) : DType::kF32); }

// A scale or zero point, shaped to broadcast with `x`: one value, or one for each index of `axis`.
Expr PerIndex(Expr values, Expr x, int64_t axis) {
  // Without such an axis, a symbolic count can only stand for 1.
  const bool lacks_axis = axis < -x.rank() || axis >= x.rank();
  if (IsSingle(values) || (lacks_axis && !values->type.is_static())) return Reshape(values, {});
  return AlongAxis(Reshape(values, {x.dim(axis)}), x.Axis(axis), x.rank());
}

// The same for input `index` of a quantizer, which may also have a value for each block.
Expr Parameter(OnnxOp& op, int index) {
  const Expr x = op.input();
  const int64_t axis = op.Int("axis", 1);
  if (op.Int("block_size", 0) == 0 || IsSingle(op.input(index)))
    return PerIndex(op.input(index), x, axis);
  const int64_t block = op.Positive("block_size");
  Shape blocks = x.shape();
  blocks[x.Axis(axis)] = FloorDiv(x.dim(axis) + (block - 1), block);
  return GatherAlong(op.input(index, blocks), axis,
                     op.builder().Iota({x.dim(axis)}) / op.builder().Size(block));
}

Expr Quantize(Expr steps, Expr zero_point) {
  return Saturate(Apply(Op::kRound, steps) + Cast(zero_point, steps.dtype()), zero_point.dtype());
}

DType TypeAttribute(OnnxOp& op, std::string_view name, DType fallback) {
  const int64_t given = op.Int(name, 0);
  return given == 0 ? fallback : static_cast<DType>(given);
}

Expr QuantizeLinear(OnnxOp& op) {
  const DType dtype =
      op.has_input(2) ? op.input(2).dtype() : TypeAttribute(op, "output_dtype", DType::kU8);
  if (!IsInteger(dtype)) throw Unsupported("the type ", dtype, " is not supported");
  const Expr scale = Parameter(op, 1);
  const DType precision =
      TypeAttribute(op, "precision", IsFloat(scale.dtype()) ? scale.dtype() : DType::kF32);
  const auto rounded = [&](Expr x) { return Real(Cast(x, precision)); };
  const Expr steps = rounded(rounded(op.input()) / rounded(scale));
  return Quantize(steps, op.has_input(2) ? Parameter(op, 2) : op.builder().Scalar(dtype, 0));
}

Expr DequantizeLinear(OnnxOp& op) {
  const Expr scale = Real(Parameter(op, 1));
  Expr x = Cast(op.input(), DType::kI32);
  if (op.has_input(2)) x = x - Cast(Parameter(op, 2), DType::kI32);
  return Cast(Cast(x, scale.dtype()) * scale,
              TypeAttribute(op, "output_dtype", op.input(1).dtype()));
}

// The values, their scale and their zero point.
Results QuantizeDynamically(Expr x) {
  const auto extreme = [&](Op reduce) {
    return Apply(Combiner(reduce), Reshape(Reduce(reduce, x, Range(0, x.rank())), {}), 0);
  };
  const Expr low = extreme(Op::kReduceMin);
  const Expr range = extreme(Op::kReduceMax) - low;
  const Expr scale = Where(Apply(Op::kEqual, range, 0), x.Literal(1), range / 255);
  const Expr zero_point = Saturate(Apply(Op::kRound, -low / scale), DType::kU8);
  return {Quantize(x / scale, zero_point), scale, zero_point};
}

// How a scale or zero point is shaped to broadcast with its tensor.
using Placement = std::function<Expr(Expr values, Expr x)>;

Expr PerRow(Expr values, Expr x) { return values.rank() > 1 ? values : PerIndex(values, x, -2); }
Expr PerColumn(Expr values, Expr x) { return values.rank() > 1 ? values : PerIndex(values, x, -1); }
Expr PerFilter(Expr values, Expr x) { return PerIndex(values, x, 0); }
Expr PerTensor(Expr values, Expr /*x*/) { return Reshape(values, {}); }

// Input `index` minus input `zero_point`, if that is given.
Expr Centered(OnnxOp& op, int index, int zero_point, const Placement& place) {
  const Expr x = Cast(op.input(index), DType::kI32);
  if (!op.has_input(zero_point)) return x;
  return x - Expand(place(Cast(op.input(zero_point), DType::kI32), x), x.shape());
}

Expr Rescale(Expr sums, Expr scale) { return Cast(sums, scale.dtype()) * scale; }

Expr MatMulInteger(OnnxOp& op) {
  return MatrixProduct(Centered(op, 0, 2, PerRow), Centered(op, 1, 3, PerColumn));
}

Expr ConvInteger(OnnxOp& op) {
  return Convolve(op, Centered(op, 0, 2, PerTensor), Centered(op, 1, 3, PerFilter), std::nullopt);
}

Expr QLinearMatMul(OnnxOp& op) {
  const Expr sums = MatrixProduct(Centered(op, 0, 2, PerRow), Centered(op, 3, 5, PerColumn));
  const Expr scale = PerRow(Real(op.input(1)), sums) * PerColumn(Real(op.input(4)), sums) /
                     PerRow(Real(op.input(6)), sums);
  return Quantize(Rescale(sums, scale), PerRow(op.input(7), sums));
}

Expr QLinearConv(OnnxOp& op) {
  const Expr sums = Convolve(op, Centered(op, 0, 2, PerTensor), Centered(op, 3, 5, PerFilter), 8);
  const Expr scale =
      Reshape(op.input(1), {}) * PerIndex(op.input(4), sums, 1) / Reshape(op.input(6), {});
  return Quantize(Rescale(sums, scale), Reshape(op.input(7), {}));
}

Expr MatMulIntegerToFloat(OnnxOp& op) {
  const Expr sums = MatrixProduct(Centered(op, 0, 4, PerRow), Centered(op, 1, 5, PerColumn));
  const Expr y = Rescale(sums, PerColumn(op.input(2), sums) * PerColumn(op.input(3), sums));
  return op.has_input(6) ? y + op.input(6) : y;
}

Expr DynamicQuantizeMatMul(OnnxOp& op) {
  const Results a = QuantizeDynamically(op.input());
  const Expr sums = MatrixProduct(Cast(a[0], DType::kI32) - Cast(a[2], DType::kI32),
                                  Centered(op, 1, 3, PerColumn));
  const Expr y = Rescale(sums, a[1] * PerColumn(op.input(2), sums));
  return op.has_input(4) ? y + op.input(4) : y;
}

}  // namespace

Expr Saturate(Expr x, DType dtype) {
  const auto limit = [&](Op reduce) { return ReduceIdentity(reduce, dtype).At<double>(0); };
  return Cast(Clamp(x, limit(Op::kReduceMax), limit(Op::kReduceMin)), dtype);
}

void AddQuantization(LoweringTable& table) {
  table.Add("QuantizeLinear", Form::kComposite, QuantizeLinear);
  table.Add("DequantizeLinear", Form::kComposite, DequantizeLinear);
  table.Add("DynamicQuantizeLinear", Form::kComposite,
            [](OnnxOp& op) { return QuantizeDynamically(op.input()); });
  table.Add("MatMulInteger", Form::kComposite, MatMulInteger);
  table.Add("ConvInteger", Form::kComposite, ConvInteger);
  table.Add("QLinearMatMul", Form::kComposite, QLinearMatMul);
  table.Add("QLinearConv", Form::kComposite, QLinearConv);
  table.Add("com.microsoft.MatMulIntegerToFloat", Form::kWidened, MatMulIntegerToFloat);
  table.Add("com.microsoft.DynamicQuantizeMatMul", Form::kComposite, DynamicQuantizeMatMul);
}

}  // namespace opf
