#include "frontend/lowerings/quantization.h"

#include <algorithm>

#include "ir/eval/evaluator.h"
#include "ir/tensor/narrow.h"

namespace opf {
namespace {

bool IsSingle(Expr x) { return Product(x.shape()) == 1; }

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
  blocks[x.Axis(axis)] = BlockCount(x.dim(axis), block);
  return RepeatForBlocks(op.input(index, blocks), axis, block, x.dim(axis));
}

DType TypeAttribute(OnnxOp& op, std::string_view name, DType fallback) {
  const int64_t given = op.Int(name, 0);
  return given == 0 ? fallback : static_cast<DType>(given);
}

Expr QuantizeToNarrow(OnnxOp& op, Expr steps, DType dtype) {
  const NarrowFormat& format = *NarrowFormatOf(dtype);
  if (!format.is_float()) steps = Apply(Op::kRound, steps);
  if (op.has_input(2)) steps = steps + Cast(Parameter(op, 2), steps.dtype());
  if (format.is_float()) return CastToNarrow(op, steps, dtype);
  return Cast(Clamp(steps, format.lowest(), format.highest()), format.wide_type());
}

Expr QuantizeLinear(OnnxOp& op) {
  const Expr scale = Parameter(op, 1);
  const DType precision =
      TypeAttribute(op, "precision", IsFloat(scale.dtype()) ? scale.dtype() : DType::kF32);
  const auto rounded = [&](Expr x) { return Real(Cast(x, precision)); };
  const Expr steps = rounded(rounded(op.input()) / rounded(scale));
  if (const std::optional<DType> narrow = op.narrow().result)
    return QuantizeToNarrow(op, steps, *narrow);
  const DType dtype =
      op.has_input(2) ? op.input(2).dtype() : TypeAttribute(op, "output_dtype", DType::kU8);
  if (!IsInteger(dtype)) throw Unsupported("the type ", dtype, " is not supported");
  return Quantize(steps, op.has_input(2) ? Parameter(op, 2) : op.builder().Scalar(dtype, 0));
}

Expr DequantizeLinear(OnnxOp& op) {
  const Expr scale = Real(Parameter(op, 1));
  Expr x = Cast(op.input(), IsFloat(op.input().dtype()) ? scale.dtype() : DType::kI32);
  if (op.has_input(2)) x = x - Cast(Parameter(op, 2), x.dtype());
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
  return NumpyMatMul(Centered(op, 0, 2, PerRow), Centered(op, 1, 3, PerColumn));
}

Expr ConvInteger(OnnxOp& op) {
  return Convolve(op, Centered(op, 0, 2, PerTensor), Centered(op, 1, 3, PerFilter), std::nullopt);
}

Expr QLinearMatMul(OnnxOp& op) {
  const Expr sums = NumpyMatMul(Centered(op, 0, 2, PerRow), Centered(op, 3, 5, PerColumn));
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

Expr QGemm(OnnxOp& op) {
  const auto matrix = [&](int index, std::string_view transposes) {
    const Expr x = Cast(op.InputOfRank(index, 2), DType::kI32);
    return op.Flag(transposes) ? Transpose(x, {1, 0}) : x;
  };
  const Expr b = matrix(3, "transB");
  Expr sums = MatMul(matrix(0, "transA") - Cast(Reshape(op.input(2), {}), DType::kI32),
                     b - PerIndex(Cast(op.input(5), DType::kI32), b, 1));
  if (op.has_input(6)) sums = sums + Expand(op.input(6), sums.shape());
  const Expr scale =
      Reshape(op.input(1), {}) * op.Float("alpha", 1) * PerIndex(op.input(4), sums, 1);
  if (!op.has_input(7) && !op.has_input(8)) return Rescale(sums, scale);
  return Quantize(Rescale(sums, scale / Reshape(op.input(7), {})), Reshape(op.input(8), {}));
}

Expr MatMulIntegerToFloat(OnnxOp& op) {
  const Expr y = DequantizedMatMul(op, {0, 2, 4}, {1, 3, 5});
  return op.has_input(6) ? y + op.input(6) : y;
}

Expr DynamicQuantizeMatMul(OnnxOp& op) {
  const Expr y = DynamicallyQuantizedMatMul(op.input(), Centered(op, 1, 3, PerColumn), op.input(2));
  return op.has_input(4) ? y + op.input(4) : y;
}

}  // namespace

Expr Real(Expr x) { return Cast(x, IsFloat(x.dtype()) ? Widened(x.dtype()) : DType::kF32); }

Expr Quantize(Expr steps, Expr zero_point) {
  return Saturate(Apply(Op::kRound, steps) + Cast(zero_point, steps.dtype()), zero_point.dtype());
}

Expr Dequantized(OnnxOp& op, Expr x, int scale, int zero_point) {
  Expr steps = Cast(x, DType::kI32);
  if (op.has_input(zero_point))
    steps = steps - Cast(Reshape(op.input(zero_point), {}), DType::kI32);
  return Rescale(steps, Real(Reshape(op.input(scale), {})));
}

Dim BlockCount(const Dim& size, int64_t block) { return FloorDiv(size + (block - 1), block); }

Expr RepeatForBlocks(Expr values, int64_t axis, int64_t block, const Dim& size) {
  axis = values.Axis(axis);
  if (size.is_constant()) block = std::min(block, size.constant());
  Shape split = values.shape();
  split.insert(split.begin() + axis + 1, block);
  Shape joined = values.shape();
  joined[axis] = joined[axis] * block;
  return Slice(Reshape(Expand(Unsqueeze(values, {axis + 1}), split), joined), axis, 0, size);
}

Expr DynamicallyQuantizedMatMul(Expr x, Expr weights, Expr weight_scale) {
  const Results a = QuantizeDynamically(x);
  const Expr sums = NumpyMatMul(Cast(a[0], DType::kI32) - Cast(a[2], DType::kI32), weights);
  return Rescale(sums, a[1] * PerColumn(weight_scale, sums));
}

Expr DequantizedMatMul(OnnxOp& op, const QuantizedInput& a, const QuantizedInput& b) {
  const Expr sums = NumpyMatMul(Centered(op, a.values, a.zero_point, PerRow),
                                Centered(op, b.values, b.zero_point, PerColumn));
  return Rescale(
      sums, PerColumn(Real(op.input(a.scale)), sums) * PerColumn(Real(op.input(b.scale)), sums));
}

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
  table.Add("com.microsoft.QuantizeLinear", Form::kComposite, QuantizeLinear);
  table.Add("com.microsoft.DequantizeLinear", Form::kComposite, DequantizeLinear);
  table.Add("com.microsoft.QGemm", Form::kComposite, QGemm);
  table.Add("com.microsoft.MatMulIntegerToFloat", Form::kWidened, MatMulIntegerToFloat);
  table.Add("com.microsoft.DynamicQuantizeMatMul", Form::kComposite, DynamicQuantizeMatMul);
}

}  // namespace opf
