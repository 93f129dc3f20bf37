#include "ir/graph/infer.h"

#include <algorithm>
#include <functional>

#include "support/error.h"

namespace opf {
namespace {

using Operands = std::vector<Value*>;

// Symbolic sizes get the benefit of the doubt: they are checked when they are bound.
bool Differ(const Dim& a, const Dim& b) { return a.is_constant() && b.is_constant() && a != b; }
bool IsNegative(const Dim& dim) { return dim.is_constant() && dim.constant() < 0; }

void ExpectCount(const Operands& operands, size_t least, size_t most) {
  if (operands.size() < least || operands.size() > most) {
    throw InvalidInput("got ", operands.size(), " operands, expected ",
                       operands.size() < least ? least : most);
  }
}

void ExpectDType(const Operands& operands, size_t index, DType expected) {
  if (operands[index]->dtype() != expected) {
    throw InvalidInput("operand ", index, " is ", operands[index]->type, ", expected ", expected);
  }
}

void ExpectPerAxis(size_t count, size_t axes, std::string_view what) {
  if (count != axes) throw InvalidInput("got ", count, " ", what, " for ", axes, " axes");
}

void ExpectDistinctAxes(const Ints& axes, const Type& type) {
  std::vector<bool> seen(type.rank());
  for (const int64_t axis : axes) {
    if (axis < 0 || axis >= type.rank() || seen[axis]) {
      throw InvalidInput("the axes ", ToString(axes), " do not fit ", type);
    }
    seen[axis] = true;
  }
}

void ExpectExpandable(const Shape& from, const Shape& to) {
  const auto fits = [](const Dim& a, const Dim& b) { return a == 1 || !Differ(a, b); };
  if (from.size() > to.size() || !std::equal(from.rbegin(), from.rend(), to.rbegin(), fits)) {
    throw InvalidInput(ToString(from), " does not broadcast to ", ToString(to));
  }
}

bool InDomain(DType dtype, Domain domain) {
  switch (domain) {
    case Domain::kNumber: return IsFloat(dtype) || IsInteger(dtype);
    case Domain::kFloat: return IsFloat(dtype);
    case Domain::kInteger: return IsInteger(dtype);
    case Domain::kBool: return dtype == DType::kBool;
    default: return true;
  }
}

Type InferElementwise(const OpInfo& info, const Operands& operands, DType declared) {
  ExpectCount(operands, info.arity, info.arity);
  Type type{operands.back()->dtype(), {}};
  if (!InDomain(type.dtype, info.domain)) {
    throw Unsupported(info.name, " does not take ", type.dtype);
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    ExpectDType(operands, i, info.op == Op::kWhere && i == 0 ? DType::kBool : type.dtype);
    type.shape = Broadcast(type.shape, operands[i]->shape());
  }
  if (info.predicate) type.dtype = DType::kBool;
  if (info.op == Op::kToE4m3 || info.op == Op::kFromE4m3) {
    if (type.dtype != (info.op == Op::kToE4m3 ? DType::kF32 : DType::kU8))
      throw Unsupported(info.name, " does not take ", type.dtype);
    type.dtype = info.op == Op::kToE4m3 ? DType::kU8 : DType::kF32;
  }
  if (info.op == Op::kCast || info.op == Op::kConvert) type.dtype = declared;
  return type;
}

void CheckSlice(const Type& input, const attr::Slice& attributes, const Shape& shape) {
  for (const size_t count : {attributes.starts.size(), attributes.steps.size(), shape.size()}) {
    ExpectPerAxis(count, input.rank(), "slice bounds");
  }
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (!shape[axis].is_constant() || shape[axis] == 0) continue;  // A symbolic count may be 0.
    const Dim& first = attributes.starts[axis];
    for (const Dim& index : {first, first + (shape[axis] - 1) * attributes.steps[axis]}) {
      if (IsNegative(index) || IsNegative(input.shape[axis] - index - 1)) {
        throw InvalidInput("a slice reads index ", index, " on axis ", axis, " of ", input);
      }
    }
  }
}

void CheckWindow(const Type& input, const attr::Window& attributes, const Shape& shape) {
  const Ints& axes = attributes.axes;
  ExpectDistinctAxes(axes, input);
  ExpectPerAxis(attributes.steps.size(), axes.size(), "strides");
  ExpectPerAxis(attributes.dilations.size(), axes.size(), "dilations");
  ExpectPerAxis(shape.size(), input.rank() + axes.size(), "sizes");
  for (size_t i = 0; i < axes.size(); ++i) {
    const Dim last = (shape[axes[i]] - 1) * attributes.steps[i] +
                     (shape[input.rank() + i] - 1) * attributes.dilations[i];
    if (attributes.steps[i] < 1 || attributes.dilations[i] < 1 ||
        (shape[axes[i]] != 0 && IsNegative(input.shape[axes[i]] - last - 1))) {
      throw InvalidInput("a window does not fit axis ", axes[i], " of ", input);
    }
  }
}

Type InferView(Op op, const Type& input, const Attributes& attributes, Shape shape) {
  if (op == Op::kReshape && Differ(Product(input.shape), Product(shape))) {
    throw InvalidInput("cannot reshape ", input, " to ", ToString(shape));
  }
  if (op == Op::kExpand) ExpectExpandable(input.shape, shape);
  if (op == Op::kSlice) CheckSlice(input, std::get<attr::Slice>(attributes), shape);
  if (op == Op::kWindow) CheckWindow(input, std::get<attr::Window>(attributes), shape);
  if (op == Op::kTranspose) {
    const Ints& order = std::get<attr::Transpose>(attributes).order;
    ExpectPerAxis(order.size(), input.rank(), "positions");
    ExpectDistinctAxes(order, input);
    shape.clear();
    for (const int64_t axis : order) shape.push_back(input.shape[axis]);
  }
  return {input.dtype, std::move(shape)};
}

Type InferConcat(const Operands& operands, int64_t joined) {
  ExpectCount(operands, 1, SIZE_MAX);
  Type type = operands[0]->type;
  ExpectDistinctAxes({joined}, type);
  for (size_t i = 1; i < operands.size(); ++i) {
    const Type& part = operands[i]->type;
    ExpectDType(operands, i, type.dtype);
    bool fits = part.rank() == type.rank();
    for (int axis = 0; fits && axis < type.rank(); ++axis) {
      fits = axis == joined || !Differ(part.shape[axis], type.shape[axis]);
    }
    if (!fits) throw InvalidInput("cannot join ", operands[0]->type, " and ", part);
    type.shape[joined] = type.shape[joined] + part.shape[joined];
  }
  return type;
}

Type InferPad(const Operands& operands, const Shape& before, const Shape& shape) {
  ExpectCount(operands, 2, 2);
  const Type& input = operands[0]->type;
  ExpectDType(operands, 1, input.dtype);
  ExpectExpandable(operands[1]->shape(), {});
  ExpectPerAxis(before.size(), input.rank(), "pads");
  ExpectPerAxis(shape.size(), input.rank(), "sizes");
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (IsNegative(before[axis]) || IsNegative(shape[axis] - input.shape[axis] - before[axis])) {
      throw InvalidInput("a pad on axis ", axis, " is negative");
    }
  }
  return {input.dtype, shape};
}

Type InferTake(const Operands& operands, int64_t axis) {
  ExpectCount(operands, 2, SIZE_MAX);
  const Type& data = operands[0]->type;
  const int indexed = static_cast<int>(operands.size()) - 1;
  if (axis < 0 || axis + indexed > data.rank())
    throw InvalidInput(indexed, " indices are too many for ", data);
  Shape shape;
  for (size_t i = 1; i < operands.size(); ++i) {
    if (operands[i]->dtype() != DType::kI16) ExpectDType(operands, i, DType::kI64);
    shape = Broadcast(shape, operands[i]->shape());
  }
  shape.insert(shape.begin(), data.shape.begin(), data.shape.begin() + axis);
  shape.insert(shape.end(), data.shape.begin() + axis + indexed, data.shape.end());
  return {data.dtype, std::move(shape)};
}

void ExpectShape(const Operands& operands, size_t index, const Shape& expected) {
  if (!std::ranges::equal(operands[index]->shape(), expected, std::not_fn(Differ))) {
    throw InvalidInput("operand ", index, " is ", operands[index]->type, ", expected the shape ",
                       ToString(expected));
  }
}

Type InferScatter(const Operands& operands) {
  ExpectCount(operands, 3, 4);
  ExpectDType(operands, 1, DType::kI64);
  ExpectDType(operands, 2, operands[0]->dtype());
  ExpectPerAxis(operands[2]->shape().size(), 2, "sizes");
  ExpectShape(operands, 1, {operands[2]->shape()[0]});
  return operands[0]->type;
}

Type InferSuppress(const Operands& operands, const Shape& shape) {
  ExpectCount(operands, 3, 3);
  ExpectPerAxis(shape.size(), 3, "sizes");
  const Shape& scores = operands[1]->shape();
  ExpectPerAxis(scores.size(), 3, "sizes");
  ExpectShape(operands, 0, {scores[0], scores[2], 4});
  ExpectShape(operands, 2, scores);
  return {DType::kI64, {scores[0], scores[1], shape[2]}};
}

Type InferRoiAlign(const Operands& operands, const Shape& shape) {
  ExpectCount(operands, 3, 3);
  ExpectPerAxis(shape.size(), 4, "sizes");
  ExpectPerAxis(operands[0]->shape().size(), 4, "sizes");
  ExpectShape(operands, 1, {shape[0], 4});
  ExpectShape(operands, 2, {shape[0]});
  ExpectDType(operands, 2, DType::kI64);
  if (!IsFloat(operands[0]->dtype()))
    throw Unsupported("RoiAlign does not take ", operands[0]->dtype());
  return {operands[0]->dtype(), shape};
}

Type InferReduce(Type type, const Ints& axes) {
  ExpectDistinctAxes(axes, type);
  for (const int64_t axis : axes) type.shape[axis] = 1;
  return type;
}

Type InferMatMul(const Operands& operands, const attr::MatMul& attributes, DType declared) {
  ExpectCount(operands, 2, 3);
  const bool sums_bytes = IsByte(operands[0]->dtype()) && declared == DType::kI32;
  ExpectDType(operands, 1, sums_bytes ? DType::kI8 : operands[0]->dtype());
  MatMulShape matmul = MeasureMatMul(operands[0]->shape(), operands[1]->shape(), attributes);
  Type type{declared == DType::kUnknown ? operands[0]->dtype() : declared, matmul.batch};
  type.shape.insert(type.shape.end(), {matmul.m, matmul.n});
  if (operands.size() == 3) {
    ExpectDType(operands, 2, type.dtype);
    ExpectExpandable(operands[2]->shape(), type.shape);
  }
  return type;
}

Type InferConv(Op op, const Operands& operands, const attr::Conv& attributes,
               const Type& declared) {
  ExpectCount(operands, 2, 4);
  const Shape& shape = declared.shape;
  const Type& x = operands[0]->type;
  const Type& weights = operands[1]->type;
  ExpectDType(operands, 1, x.dtype);
  const auto misfit = [&] {
    return InvalidInput("the weights ", weights, " do not turn ", x, " into ", ToString(shape));
  };
  if (x.rank() < 3 || weights.rank() != x.rank() || std::ssize(shape) != x.rank()) throw misfit();
  for (const size_t count :
       {attributes.pads.size(), attributes.strides.size(), attributes.dilations.size()}) {
    ExpectPerAxis(count, x.rank() - 2, "pads, strides or dilations");
  }
  const auto is_positive = [](int64_t value) { return value > 0; };
  if (std::ranges::any_of(attributes.pads, IsNegative) ||
      !std::ranges::all_of(attributes.strides, is_positive) ||
      !std::ranges::all_of(attributes.dilations, is_positive)) {
    throw InvalidInput("a pad is negative, or a stride or a dilation is not positive");
  }
  const int64_t wide = (op == Op::kConv ? x.shape : shape)[1].constant();
  const int64_t narrow = (op == Op::kConv ? shape : x.shape)[1].constant();
  const int64_t per_group = weights.shape[1].constant();
  const int64_t groups = per_group == 0 ? 1 : wide / per_group;
  if (Differ(shape[0], x.shape[0]) || Differ(weights.shape[0], narrow) || groups == 0 ||
      groups * per_group != wide || narrow % groups != 0) {
    throw misfit();
  }
  const bool keeps_wide_sums =
      operands.size() > 2 || (IsHalf(x.dtype) && declared.dtype == DType::kF32);
  return {keeps_wide_sums ? DType::kF32 : x.dtype, shape};
}

Type InferUnchecked(Op op, const Operands& operands, const Attributes& attributes,
                    const Type& declared) {
  if (IsElementwise(op)) return InferElementwise(Info(op), operands, declared.dtype);
  if (IsView(op) || IsReduce(op)) {
    ExpectCount(operands, 1, 1);
    return IsView(op) ? InferView(op, operands[0]->type, attributes, declared.shape)
                      : InferReduce(operands[0]->type, std::get<attr::Reduce>(attributes).axes);
  }
  if (IsScatter(op)) return InferScatter(operands);
  switch (op) {
    case Op::kConstant: return std::get<attr::Constant>(attributes).tensor.type();
    case Op::kDims:
      ExpectPerAxis(std::get<attr::Dims>(attributes).values.size(), declared.elements(), "values");
      return {DType::kI64, declared.shape};
    case Op::kIota: return {DType::kI64, declared.shape};
    case Op::kConcat: return InferConcat(operands, std::get<attr::Concat>(attributes).axis);
    case Op::kPad:
      return InferPad(operands, std::get<attr::Pad>(attributes).before, declared.shape);
    case Op::kSeed: return {DType::kU64, {}};
    case Op::kTake: return InferTake(operands, std::get<attr::Take>(attributes).axis);
    case Op::kTopK:
      ExpectCount(operands, 1, 2);
      ExpectPerAxis(declared.shape.size(), operands[0]->type.rank(), "sizes");
      return {DType::kI64, declared.shape};
    case Op::kNonZero:
      ExpectCount(operands, 1, 1);
      ExpectDType(operands, 0, DType::kBool);
      ExpectPerAxis(declared.shape.size(), 2, "sizes");
      return {DType::kI64, {operands[0]->type.rank(), declared.shape[1]}};
    case Op::kSuppress: return InferSuppress(operands, declared.shape);
    case Op::kRoiAlign: return InferRoiAlign(operands, declared.shape);
    case Op::kConv:
    case Op::kConvTranspose:
      return InferConv(op, operands, std::get<attr::Conv>(attributes), declared);
    case Op::kMatMul:
      return InferMatMul(operands, std::get<attr::MatMul>(attributes), declared.dtype);
    case Op::kPartsGemm: {
      ExpectCount(operands, 2, 2);
      ExpectPerAxis(operands[1]->shape().size(), 3, "sizes");
      const Ints& counts = std::get<attr::Parts>(attributes).counts;
      ExpectPerAxis(operands[0]->shape().size(), std::ssize(counts) + 2, "sizes");
      return {DType::kF32, {1, operands[0]->shape()[0] * Product(counts), operands[1]->shape()[1]}};
    }
    case Op::kRowStatistics: {
      ExpectCount(operands, 1, 2);
      ExpectPerAxis(operands[0]->shape().size(), 3, "sizes");
      return {DType::kF32, {operands[0]->shape()[0], operands[0]->shape()[1], 2}};
    }
    case Op::kGemm:
    case Op::kNormedGemm:
    case Op::kSplitFp16Gemm:
    case Op::kSplitTf32Gemm: {
      ExpectCount(operands, 2, 6);
      const auto& matmul = std::get<attr::MatMul>(attributes);
      const bool is_exact = IsByte(operands[0]->dtype()) && !matmul.e4m3;
      if (op == Op::kGemm && operands.size() == 3) {
        ExpectDType(operands, 2, DType::kI32);
        return {DType::kF32,
                {operands[2]->shape()[0], operands[0]->shape()[1], operands[1]->shape()[1]}};
      }
      return InferMatMul({operands[0], operands[1]}, matmul, is_exact ? DType::kI32 : DType::kF32);
    }
    case Op::kUnpack: ExpectCount(operands, 3, 3); return declared;
    case Op::kPackedMatMul: {
      ExpectCount(operands, 4, 4);
      Shape shape = operands[0]->shape();
      shape.back() = operands[1]->shape().end()[-2];
      return {DType::kF32, shape};
    }
    case Op::kMagnitudeBound: ExpectCount(operands, 1, 1); return {DType::kF32, {}};
    case Op::kExtremes: ExpectCount(operands, 1, 1); return {DType::kF32, {2}};
    default: throw InternalError(Info(op).name, " is not a primitive");
  }
}

}  // namespace

MatMulShape MeasureMatMul(const Shape& a, const Shape& b, const attr::MatMul& attributes) {
  const auto from_end = [](const Shape& shape, bool last) { return shape.end()[last ? -1 : -2]; };
  if (a.size() < 2 || b.size() < 2 ||
      Differ(from_end(a, !attributes.transpose_a), from_end(b, attributes.transpose_b))) {
    throw InvalidInput("cannot multiply ", ToString(a), attributes.transpose_a ? " transposed" : "",
                       " by ", ToString(b), attributes.transpose_b ? " transposed" : "");
  }
  return {Broadcast(BatchOf(a), BatchOf(b)), from_end(a, attributes.transpose_a),
          from_end(b, !attributes.transpose_b), from_end(a, !attributes.transpose_a)};
}

Type InferType(Op op, const Operands& operands, const Attributes& attributes,
               const Type& declared) {
  Type type = InferUnchecked(op, operands, attributes, declared);
  if (op != Op::kConstant && !IsComputable(type.dtype)) {
    throw Unsupported("the type ", type.dtype, " is not supported");
  }
  if (std::ranges::any_of(type.shape, IsNegative)) {
    throw InvalidInput("the result ", type, " has a negative dimension");
  }
  if (type.is_static()) ByteSize(type.dtype, type.sizes());  // Throws if it overflows.
  return type;
}

bool HasByteOperands(const Node& matmul) {
  return IsByte(matmul.operands[0]->dtype()) && !IsByte(matmul.result()->dtype());
}

bool IsBias(const Shape& addend, const Shape& shape) {
  return addend.empty() || (Product(addend) == addend.back() && BroadcastsTo(addend, shape));
}

}  // namespace opf
