// Operators whose results follow from attributes, shapes and positions.
#include <algorithm>
#include <cmath>

#include "frontend/lowerings/families.h"
#include "frontend/tensors/tensor_proto.h"

namespace opf {
namespace {

Tensor ConstantValue(OnnxOp& op) {
  if (op.Has("value")) return op.TensorAttribute("value");
  if (op.Has("value_float")) return Tensor::Scalar(DType::kF32, op.Float("value_float", 0));
  if (op.Has("value_int")) return Tensor::Vector({op.Int("value_int")}).Reshaped({});
  if (op.Has("value_ints")) return Tensor::Vector(op.IntList("value_ints"));
  if (!op.Has("value_floats")) throw Unsupported("strings and sparse tensors are not supported");
  const std::vector<double> values = op.FloatList("value_floats");
  return Tensor::Of(DType::kF32, {std::ssize(values)}, values);
}

Expr ShapeOf(OnnxOp& op) {
  const Shape& shape = op.input().shape();
  const int64_t rank = op.input().rank();
  const auto clamped = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t first = clamped(op.Int("start", 0));
  const int64_t last = std::max(first, clamped(op.Int("end", rank)));
  return op.builder().Dims({shape.begin() + first, shape.begin() + last}, {last - first});
}

Expr ConstantOfShape(OnnxOp& op) {
  const Tensor fill =
      op.Has("value") ? op.TensorAttribute("value") : Tensor::Scalar(DType::kF32, 0);
  return Expand(Reshape(op.builder().Constant(fill), {}), op.InputDims(0));
}

Dim RangeLength(OnnxOp& op) {
  if (IsFloat(op.input().dtype())) {
    const auto value = [&](int index) { return OnlyElement<double>(op.InputTensor(index)); };
    const Value* sizes = SizesBeforeCast(op.input(1));
    if (sizes != nullptr && value(0) == 0 && value(2) == 1) {
      constexpr int64_t kLargestWholeFloat = 1 << 24;
      const Dim limit = Product(*KnownDims(sizes));
      op.Assume(kLargestWholeFloat - limit);
      return Max(limit, 0);
    }
    const DType dtype = Widened(op.input().dtype());
    const double length = std::ceil(RoundTo(dtype, RoundTo(dtype, value(1) - value(0)) / value(2)));
    if (!(length < 0x1p62)) throw InvalidInput("its length is not finite");
    return static_cast<int64_t>(std::max(length, 0.0));
  }
  const auto step = OnlyElement<int64_t>(op.InputTensor(2));
  const int64_t sign = step < 0 ? -1 : 1;
  const Dim span = (Product(op.InputDims(1)) - Product(op.InputDims(0))) * sign;
  return Max(FloorDiv(span + Dim(step) * sign - 1, Dim(step) * sign), 0);
}

Expr RangeOp(OnnxOp& op) {
  const Dim length = RangeLength(op);
  // A range this short may be a list of axes, which other lowerings must be able to read.
  const Expr steps = length.is_constant() && length.constant() <= kMaxRank
                         ? op.builder().Constant(Tensor::Vector(Range(0, length.constant())))
                         : op.builder().Iota({length});
  return Cast(steps, op.input().dtype()) * Reshape(op.input(2), {}) + Reshape(op.input(0), {});
}

// For each element of a matrix, which diagonal it lies on: 0 is the main one, 1 the next above.
Expr Diagonals(Expr x) { return Positions(x, -1) - Positions(x, -2); }

Expr EyeLike(OnnxOp& op) {
  const Expr x = op.InputOfRank(0, 2);
  const Expr ones = Apply(Op::kEqual, Diagonals(x), op.builder().Size(op.Int("k", 0)));
  return Cast(ones, op.Has("dtype") ? static_cast<DType>(op.Int("dtype")) : x.dtype());
}

Expr Trilu(OnnxOp& op) {
  const Expr x = op.input();
  const Expr k = op.has_input(1) ? Reshape(op.input(1), {}) : op.builder().Size(0);
  const Op keeps = op.Flag("upper", true) ? Op::kGreaterOrEqual : Op::kLessOrEqual;
  return Where(Apply(keeps, Diagonals(x), k), x, x.Literal(0));
}

Expr OneHot(OnnxOp& op) {
  const int64_t axis = op.Int("axis", -1);
  const Expr given = Unsqueeze(Cast(op.input(0), DType::kI64), {axis});
  const Dim depth = op.InputDim(1);
  const Expr indices =
      op.opset() < 11 ? given
                      : Where(Apply(Op::kLess, given, 0), given + op.builder().Size(depth), given);
  const Expr classes = AlongAxis(op.builder().Iota({depth}), given.Axis(axis), given.rank());
  const Expr values = op.input(2, {2});
  return Where(Apply(Op::kEqual, indices, classes), Select(values, 0, 1), Select(values, 0, 0));
}

}  // namespace

void AddConstants(LoweringTable& table) {
  table.Add("Constant", Form::kPrimitive,
            [](OnnxOp& op) { return op.builder().Constant(ConstantValue(op)); });
  table.Add("Identity", Form::kPrimitive, [](OnnxOp& op) { return op.input(); });
  table.Add("Shape", Form::kPrimitive, ShapeOf);
  table.Add("Size", Form::kPrimitive,
            [](OnnxOp& op) { return op.builder().Size(Product(op.input().shape())); });
  table.Add("ConstantOfShape", Form::kComposite, ConstantOfShape);
  table.Add("Range", Form::kWidened, RangeOp);
  table.Add("EyeLike", Form::kComposite, EyeLike);
  table.Add("Trilu", Form::kComposite, Trilu);
  table.Add("OneHot", Form::kComposite, OneHot);
}

}  // namespace opf
