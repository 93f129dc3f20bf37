// Operators that read at computed positions.
#include "ir/onnx/lowerings/families.h"

namespace opf {
namespace {

Expr Gather(OnnxOp& op) {
  const Expr data = op.input(0);
  const Expr indices = op.input(1);
  const int64_t axis = data.Axis(op.Int("axis", 0));
  const Tensor* known = indices->constant();
  if (known != nullptr && indices.rank() == 0 && data.dim(axis).is_constant()) {
    const int64_t size = data.dim(axis).constant();
    const auto index = known->At<int64_t>(0);
    return Squeeze(Slice(data, axis, index < 0 ? index + size : index, 1), {axis});
  }
  if (axis == 0) return Take(data, {indices});
  Shape merged(data.shape().begin() + axis - 1, data.shape().end());
  Shape leading(data.shape().begin(), data.shape().begin() + axis);
  merged[0] = Product(leading);
  leading.resize(axis + indices.rank(), 1);
  return Take(Reshape(data, merged), {op.builder().Iota(leading), indices});
}

Expr GatherElements(OnnxOp& op) {
  const Expr data = op.input(0);
  const Expr indices = op.input(1);
  const int64_t chosen = data.Axis(op.Int("axis", 0));
  if (indices.rank() != data.rank()) throw InvalidInput("its inputs differ in rank");
  std::vector<Expr> coordinates;
  coordinates.reserve(data.rank());
  for (int axis = 0; axis < data.rank(); ++axis) {
    coordinates.push_back(axis == chosen ? indices : Positions(indices, axis));
  }
  return Take(data, coordinates);
}

}  // namespace

void AddIndexing(LoweringTable& table) {
  table.Add("Gather", Form::kComposite, Gather);
  table.Add("GatherElements", Form::kComposite, GatherElements);
}

}  // namespace opf
