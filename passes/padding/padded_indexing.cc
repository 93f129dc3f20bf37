#include "passes/padding/padded_indexing.h"

#include <algorithm>
#include <cmath>

#include "ir/eval/evaluator.h"
#include "passes/padding/padded_movement.h"

namespace opf {
namespace {

Padded Dense(PaddingBuilder& builder, Padded x) {
  for (int axis = 0; axis < x.rank(); ++axis) x = builder.Densified(x, axis);
  return x;
}

Value* DenseAndZeroed(PaddingBuilder& builder, const Padded& x) {
  return builder.Zeroed(Dense(builder, x), Range(0, x.rank())).value;
}

Padded EmitDense(PaddingBuilder& builder, const Node& node, std::vector<Value*> operands,
                 Attributes attributes, const Shape& shape) {
  Padded result{builder.Emit(node.op, std::move(operands), std::move(attributes),
                             {node.result()->dtype(), Capacities(builder, shape)})};
  for (const Dim& dim : shape) result.axes.push_back({{dim}});
  return result;
}

// Of equal elements the first wins, so padding that is as bad as any comes last.
Padded PadTopK(PaddingBuilder& builder, const Node& node, Padded x, const Shape& shape) {
  const int64_t axis = x.rank() - 1;
  const DType dtype = x.value->dtype();
  const bool largest = node.top_k().largest;
  const Tensor worst = !largest && IsFloat(dtype)
                           ? Tensor::Scalar(dtype, NAN)
                           : ReduceIdentity(largest ? Op::kReduceMax : Op::kReduceMin, dtype);
  x = builder.Masked(builder.Densified(x, axis), {axis}, builder.Constant(worst), Fill::kUnknown);
  if (builder.Capacity(shape.back()) > x.value->shape().back().constant())
    throw NeedsExactSizes(node);
  Padded top{
      builder.Emit(node.op, {x.value}, node.attributes, {DType::kI64, Capacities(builder, shape)}),
      x.AxesKeeping({})};
  top.axes.back() = {{shape.back()}};
  return top;
}

// A box whose score is NaN is dropped.
Padded PadSuppress(PaddingBuilder& builder, const Node& node, const std::vector<Padded>& operands,
                   const Shape& shape) {
  const Padded scores =
      builder.Masked(Dense(builder, operands[1]), {2},
                     builder.Scalar(operands[1].value->dtype(), NAN), Fill::kUnknown);
  return EmitDense(
      builder, node,
      {Dense(builder, operands[0]).value, scores.value, Dense(builder, operands[2]).value},
      node.attributes, shape);
}

Padded PadRoiAlign(PaddingBuilder& builder, const Node& node, const std::vector<Padded>& operands,
                   const Shape& shape) {
  if (std::ranges::any_of(operands[0].axes, IsFree)) throw NeedsExactSizes(node);
  return EmitDense(builder, node,
                   {operands[0].value, DenseAndZeroed(builder, operands[1]),
                    DenseAndZeroed(builder, operands[2])},
                   node.attributes, shape);
}

Padded PadScatter(PaddingBuilder& builder, const Node& node, std::vector<Padded> operands,
                  const Shape& shape) {
  const Dim length = builder.Simplify(node.operands[2]->shape()[1]);
  // The trailing axes that make up a row.
  auto inner = shape.end();
  while (inner != shape.begin() && Product({inner, shape.end()}) != length) --inner;
  if (Product({inner, shape.end()}) != length) throw NeedsExactSizes(node);
  Padded matrix = builder.Reshaped(operands[0], {Product({shape.begin(), inner}), length});
  Padded& rows = operands[1];
  Padded& updates = operands[2];
  builder.Align({{&rows, 0}, {&updates, 0}}, SizeOf(rows.axes[0]));
  builder.Align({{&matrix, 1}, {&updates, 1}}, length);
  rows.value = builder.StoredIndex(builder.Wrap(rows.value), matrix.axes[0]);
  rows = builder.Masked(rows, {0}, builder.Size(kNoRow), Fill::kUnknown);
  return builder.Reshaped(
      {builder.Emit(node.op, {matrix.value, rows.value, updates.value}), matrix.AxesKeeping({})},
      shape);
}

}  // namespace

Padded PadIndexing(PaddingBuilder& builder, const Node& node, std::vector<Padded> operands,
                   const Shape& shape) {
  switch (node.op) {
    case Op::kTopK: return PadTopK(builder, node, operands[0], shape);
    case Op::kNonZero:
      return EmitDense(builder, node, {DenseAndZeroed(builder, operands[0])},
                       attr::NonZero{.pads = true}, shape);
    case Op::kSuppress: return PadSuppress(builder, node, operands, shape);
    case Op::kRoiAlign: return PadRoiAlign(builder, node, operands, shape);
    default: return PadScatter(builder, node, std::move(operands), shape);
  }
}

}  // namespace opf
