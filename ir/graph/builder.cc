#include "ir/graph/builder.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/infer.h"
#include "ir/sizes/shape_folding.h"
#include "support/error.h"

namespace opf {
namespace {

bool IsSmall(const Type& type) { return type.is_static() && type.elements() <= kMaxEagerElements; }

std::optional<std::vector<Tensor>> SmallConstants(const std::vector<Value*>& values) {
  std::vector<Tensor> tensors;
  for (const Value* value : values) {
    if (value->constant() == nullptr || !IsSmall(value->type)) return std::nullopt;
    tensors.push_back(*value->constant());
  }
  return tensors;
}

}  // namespace

int64_t Expr::Axis(int64_t axis) const {
  if (axis < -rank() || axis >= rank()) throw InvalidInput(value_->type, " has no axis ", axis);
  return axis < 0 ? axis + rank() : axis;
}

Expr Expr::Literal(double value) const { return builder_->Scalar(dtype(), value); }

Node& Builder::EmitNode(Op op, std::vector<Value*> operands, Attributes attributes,
                        const std::vector<Type>& types) {
  return graph_.Insert(before_, op, std::move(operands), std::move(attributes), types, origins_);
}

Expr Builder::Emit(Op op, std::vector<Value*> operands, Attributes attributes,
                   const Type& declared) {
  const Type type = InferType(op, operands, attributes, declared);
  if (!operands.empty() && IsSmall(type) && !HasSymbols(attributes)) {
    if (const auto tensors = SmallConstants(operands)) {
      return Constant(EvaluatePrimitive(op, attributes, *tensors, type));
    }
    if (const auto folded = FoldShapeArithmetic(*this, op, operands, attributes, type)) {
      return *folded;
    }
  }
  return Wrap(EmitNode(op, std::move(operands), std::move(attributes), {type}).result());
}

std::vector<Expr> Builder::Inline(const Graph& body, const std::vector<Value*>& inputs) {
  absl::flat_hash_map<const Value*, Value*> copies;
  for (size_t i = 0; i < inputs.size(); ++i) copies[body.inputs()[i]] = inputs[i];
  std::vector<Expr> outputs;
  for (const Node& node : body.nodes()) {
    if (node.op == Op::kInput) continue;
    std::vector<Value*> operands;
    operands.reserve(node.operands.size());
    for (const Value* operand : node.operands) operands.push_back(copies.at(operand));
    if (node.op == Op::kReturn) {
      for (Value* output : operands) outputs.push_back(Wrap(output));
      break;
    }
    Node& copy = EmitNode(node.op, std::move(operands), node.attributes, node.result_types());
    copy.role = node.role;
    for (size_t i = 0; i < node.results.size(); ++i) {
      copies[node.results[i].get()] = copy.results[i].get();
    }
  }
  return outputs;
}

Expr Builder::Constant(Tensor tensor) {
  return Emit(Op::kConstant, {}, attr::Constant{std::move(tensor)});
}

Expr Builder::Dims(const Shape& values, const Ints& sizes) {
  if (std::ranges::all_of(values, &Dim::is_constant)) {
    return Constant(Tensor::Of(DType::kI64, sizes, ToInts(values)));
  }
  return Emit(Op::kDims, {}, attr::Dims{values}, {DType::kI64, ToShape(sizes)});
}

Expr Builder::Iota(const Shape& shape) { return Emit(Op::kIota, {}, {}, {DType::kI64, shape}); }

Expr BitCast(Expr x, const Type& type) {
  if (const Tensor* known = x->constant())
    return x.builder().Constant(Tensor::CopyOf(type.dtype, type.sizes(), known->data()));
  return x.builder().Wrap(x.builder().EmitNode(Op::kBitCast, {x}, {}, {type}).result());
}

std::optional<Shape> KnownDims(const Value* value) {
  if (value->producer->op == Op::kDims) return value->producer->dims().values;
  if (!IsInteger(value->dtype()) || !IsSmall(value->type)) return std::nullopt;
  if (value->producer->op == Op::kIota) return ToShape(Range(0, value->type.elements()));
  if (value->constant() == nullptr) return std::nullopt;
  return ToShape(value->constant()->ToVector<int64_t>());
}

Expr Apply(Op op, Expr x) { return x.builder().Emit(op, {x}); }

Expr Apply(Op op, Expr a, Expr b) { return a.builder().Emit(op, {a, b}); }

Expr Where(Expr condition, Expr if_true, Expr if_false) {
  return condition.builder().Emit(Op::kWhere, {condition, if_true, if_false});
}

Expr Cast(Expr x, DType dtype) {
  return x.dtype() == dtype ? x : x.builder().Emit(Op::kCast, {x}, {}, {dtype});
}

Expr Convert(Expr x, DType dtype) {
  return x.dtype() == dtype ? x : x.builder().Emit(Op::kConvert, {x}, {}, {dtype});
}

Expr Reshape(Expr x, const Shape& shape) {
  return x.shape() == shape ? x : x.builder().Emit(Op::kReshape, {x}, {}, {x.dtype(), shape});
}

Expr Transpose(Expr x, const Ints& order) {
  return order == Range(0, x.rank())
             ? x
             : x.builder().Emit(Op::kTranspose, {x}, attr::Transpose{order});
}

Expr SwapLastAxes(Expr x) {
  Ints order = Range(0, x.rank());
  std::swap(order.end()[-2], order.back());
  return Transpose(x, order);
}

Expr MoveAxis(Expr x, int64_t from, int64_t to) {
  Ints order = Range(0, x.rank());
  order.erase(order.begin() + x.Axis(from));
  order.insert(order.begin() + x.Axis(to), x.Axis(from));
  return Transpose(x, order);
}

Expr Expand(Expr x, const Shape& shape) {
  return x.shape() == shape ? x : x.builder().Emit(Op::kExpand, {x}, {}, {x.dtype(), shape});
}

Expr Slice(Expr x, int64_t axis, const Dim& first, const Dim& count, int64_t step) {
  axis = x.Axis(axis);
  if (first == 0 && step == 1 && count == x.dim(axis)) return x;
  attr::Slice attributes{.starts = Shape(x.rank(), 0), .steps = Ints(x.rank(), 1)};
  Type type = x->type;
  attributes.starts[axis] = first;
  attributes.steps[axis] = count == 1 ? 1 : step;
  type.shape[axis] = count;
  return x.builder().Emit(Op::kSlice, {x}, std::move(attributes), type);
}

Expr Pad(Expr x, const Shape& before, const Shape& after, Expr fill) {
  Type type = x->type;
  for (int i = 0; i < x.rank(); ++i) type.shape[i] = before.at(i) + type.shape[i] + after.at(i);
  if (before == Shape(x.rank(), 0) && before == after) return x;
  return x.builder().Emit(Op::kPad, {x, fill}, attr::Pad{before}, type);
}

Expr Reduce(Op op, Expr x, Ints axes) {
  for (int64_t& axis : axes) axis = x.Axis(axis);
  std::erase_if(axes, [&](int64_t axis) { return x.dim(axis) == 1; });
  std::ranges::sort(axes);
  axes.erase(std::ranges::unique(axes).begin(), axes.end());
  return axes.empty() ? x : x.builder().Emit(op, {x}, attr::Reduce{std::move(axes)});
}

Expr Concat(const std::vector<Expr>& parts, int64_t axis) {
  const Expr first = parts.at(0);
  const attr::Concat attributes{first.Axis(axis)};
  if (parts.size() == 1) return first;
  return first.builder().Emit(Op::kConcat, {parts.begin(), parts.end()}, attributes);
}

Expr Take(Expr data, const std::vector<Expr>& indices, int64_t axis) {
  std::vector<Value*> operands = {data};
  for (const Expr index : indices) operands.push_back(Cast(index, DType::kI64));
  return data.builder().Emit(Op::kTake, std::move(operands), attr::Take{.axis = axis});
}

Expr TopK(Expr x, const Dim& k, bool largest) {
  Type type{DType::kI64, x.shape()};
  type.shape[x.Axis(-1)] = k;
  return x.builder().Emit(Op::kTopK, {x}, attr::TopK{.largest = largest}, type);
}

Expr MatMul(Expr a, Expr b) { return a.builder().Emit(Op::kMatMul, {a, b}, attr::MatMul{}); }

Expr Window(Expr x, const std::vector<WindowAxis>& axes) {
  attr::Window attributes;
  Type type = x->type;
  for (const WindowAxis& window : axes) {
    attributes.axes.push_back(x.Axis(window.axis));
    attributes.steps.push_back(window.step);
    attributes.dilations.push_back(window.dilation);
    type.shape[attributes.axes.back()] = window.count;
    type.shape.emplace_back(window.size);
  }
  return x.builder().Emit(Op::kWindow, {x}, std::move(attributes), type);
}

}  // namespace opf
