// Operators that write at computed positions.
#include "frontend/lowerings/families.h"
#include "frontend/lowerings/windows.h"

namespace opf {
namespace {

Op ReadMode(OnnxOp& op) {
  const std::string name = op.Choice("reduction", {"none", "add", "mul", "max", "min"});
  if (name == "add") return Op::kScatterAdd;
  if (name == "mul") return Op::kScatterMul;
  if (name == "max") return Op::kScatterMax;
  return name == "min" ? Op::kScatterMin : Op::kScatter;
}

// NumPy's `data[coordinates] = updates`.
Expr Scatter(Expr data, const std::vector<Expr>& coordinates, Expr updates, Op mode) {
  if (updates.dtype() != data.dtype()) throw InvalidInput("its data and updates differ in type");
  const Dim length = Product(DimsOf(data, std::ssize(coordinates)));
  // The Take checks the coordinates.
  const Expr rows =
      Take(data.builder().Iota(DimsOf(data, 0, std::ssize(coordinates))), coordinates);
  const Dim count = Product(rows.shape());
  return data.builder().Emit(mode,
                             {data, Reshape(rows, {count}), Reshape(updates, {count, length})});
}

Expr ScatterElements(OnnxOp& op) {
  const Expr data = op.input(0);
  const Expr indices = op.InputOfRank(1, data.rank());
  return Scatter(data, ElementCoordinates(indices, op.Int("axis", 0)), op.input(2, indices.shape()),
                 ReadMode(op));
}

Expr ScatterNd(OnnxOp& op) {
  const Expr data = op.input(0);
  const Expr indices = op.input(1);
  const int64_t depth = indices.dim(-1).constant();
  const Expr updates =
      op.input(2, Join(DimsOf(indices, 0, indices.rank() - 1), DimsOf(data, depth)));
  return Scatter(data, Unstack(indices, -1), updates, ReadMode(op));
}

Expr MaxUnpool(OnnxOp& op) {
  const Expr x = op.input();
  Shape shape = DimsOf(x, 0, 2);
  for (const KernelAxis& axis :
       ReadKernel(op, PerAxis(op, "kernel_shape", SpatialRank(x), 1)).axes) {
    shape.push_back((x.shape()[shape.size()] - 1) * axis.stride + axis.span() - axis.before -
                    axis.after);
  }
  // The indices count in the given shape, as in PyTorch and ONNX Runtime.
  if (op.has_input(2)) {
    op.input(2, {x.rank()});
    shape = op.InputDims(2);
  }
  const Expr zeros = Expand(x.Literal(0), {Product(shape)});
  return Reshape(Scatter(zeros, {op.input(1, x.shape())}, x, Op::kScatter), shape);
}

// Each position of the cache looks for its update, so that this is elementwise work.
Expr TensorScatter(OnnxOp& op) {
  Builder& builder = op.builder();
  const Expr cache = op.input(0);
  const int64_t axis = cache.Axis(op.Int("axis", -2));
  if (axis == 0) throw InvalidInput("its axis is the batch");
  Shape shape = cache.shape();
  shape[axis] = op.InputOfRank(1, cache.rank()).dim(axis);
  const Expr update = op.input(1, shape);
  if (shape[axis] == 0) return cache;
  const Dim room = cache.dim(axis) - shape[axis] + 1;
  if (room.is_constant() && room.constant() < 1) {
    throw InvalidInput("the update ", update->type, " is longer than the cache ", cache->type);
  }
  const bool circular = op.Choice("mode", {"linear", "circular"}) == "circular";
  Expr starts = op.has_input(2) ? op.input(2, {cache.dim(0)}) : builder.Dims({0}, {1});
  if (!circular) {
    // A Take reports a start that leaves no room, and a negative one once that is out of its reach.
    starts = Take(builder.Iota({room}),
                  {Where(Apply(Op::kLess, starts, 0), starts - builder.Size(room), starts)});
  }
  Expr offsets = Positions(cache, axis) - AlongAxis(starts, 0, cache.rank());
  offsets = Apply(Op::kMod, offsets, builder.Size(cache.dim(axis)));
  const Expr last = builder.Size(shape[axis] - 1);
  std::vector<Expr> coordinates = ElementCoordinates(cache, axis);
  coordinates[axis] = Apply(Op::kMin, offsets, last);
  return Where(Apply(Op::kLessOrEqual, offsets, last), Take(update, coordinates), cache);
}

}  // namespace

void AddScatters(LoweringTable& table) {
  table.Add("Scatter", Form::kComposite, ScatterElements);
  table.Add("ScatterElements", Form::kComposite, ScatterElements);
  table.Add("ScatterND", Form::kComposite, ScatterNd);
  table.Add("MaxUnpool", Form::kComposite, MaxUnpool);
  table.Add("TensorScatter", Form::kComposite, TensorScatter);
}

}  // namespace opf
