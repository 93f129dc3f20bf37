// Operators that read at computed positions.
#include "frontend/lowerings/families.h"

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
    return Select(data, axis, index < 0 ? index + size : index);
  }
  return GatherAlong(data, axis, indices);
}

Expr GatherElements(OnnxOp& op) {
  const Expr data = op.input(0);
  return Take(data, ElementCoordinates(op.InputOfRank(1, data.rank()), op.Int("axis", 0)));
}

Results TopKOp(OnnxOp& op) {
  const int64_t axis = op.Int("axis", -1);
  const Expr rows = MoveAxis(op.input(), axis, -1);
  const Dim k = op.has_input(1) ? op.InputDim(1) : op.Int("k");
  const auto is_negative = [](const Dim& dim) { return dim.is_constant() && dim.constant() < 0; };
  if (is_negative(k) || is_negative(rows.dim(-1) - k)) {
    throw InvalidInput("cannot take ", k, " of ", rows.dim(-1), " elements");
  }
  const Expr indices = MoveAxis(TopK(rows, k, op.Flag("largest", true)), -1, axis);
  return {Take(op.input(), ElementCoordinates(indices, axis)), indices};
}

Expr GatherNd(OnnxOp& op) {
  const Expr data = op.input(0);
  const Expr indices = op.input(1);
  const int64_t batch_rank = op.Int("batch_dims", 0);
  const int64_t depth = indices.dim(-1).constant();
  if (batch_rank < 0 || batch_rank >= indices.rank() || depth < 1 ||
      depth > data.rank() - batch_rank) {
    throw InvalidInput(indices->type, " cannot index ", data->type, " with ", batch_rank,
                       " batch axes");
  }
  op.input(1, Join(DimsOf(data, 0, batch_rank), DimsOf(indices, batch_rank)));
  std::vector<Expr> coordinates;
  coordinates.reserve(batch_rank + depth);
  for (int64_t axis = 0; axis < batch_rank; ++axis) {
    coordinates.push_back(Positions(Select(indices, -1, 0), axis));
  }
  for (int64_t i = 0; i < depth; ++i) coordinates.push_back(Select(indices, -1, i));
  return Take(data, coordinates);
}

Expr ReverseSequence(OnnxOp& op) {
  const Expr x = op.input();
  const int64_t batch = op.Int("batch_axis", 1);
  const int64_t time = op.Int("time_axis", 0);
  if ((batch != 0 && batch != 1) || time != 1 - batch) {
    throw InvalidInput("its batch and time axes must be 0 and 1, in either order");
  }
  const Expr lengths = AlongAxis(op.input(1, {x.dim(batch)}), batch, 2);
  const Expr steps = AlongAxis(op.builder().Iota({x.dim(time)}), time, 2);
  const Expr rows = AlongAxis(op.builder().Iota({x.dim(batch)}), batch, 2);
  const Expr sources = Where(Apply(Op::kLess, steps, lengths), lengths - steps - 1, steps);
  return time == 0 ? Take(x, {sources, rows}) : Take(x, {rows, sources});
}

}  // namespace

std::vector<Expr> ElementCoordinates(Expr indices, int64_t axis) {
  std::vector<Expr> coordinates;
  for (const int64_t i : Range(0, indices.rank())) coordinates.push_back(Positions(indices, i));
  coordinates[indices.Axis(axis)] = indices;
  return coordinates;
}

Expr GatherAlong(Expr data, int64_t axis, Expr indices) {
  axis = data.Axis(axis);
  if (axis == 0) return Take(data, {indices});
  Shape leading = DimsOf(data, 0, axis);
  const Expr merged = Reshape(data, Join({Product(leading)}, DimsOf(data, axis)));
  leading.resize(axis + indices.rank(), 1);
  return Take(merged, {data.builder().Iota(leading), indices});
}

void AddIndexing(LoweringTable& table) {
  table.Add("Gather", Form::kComposite, Gather);
  table.Add("GatherElements", Form::kComposite, GatherElements);
  table.Add("GatherND", Form::kComposite, GatherNd);
  table.Add("TopK", Form::kComposite, TopKOp);
  table.Add("ReverseSequence", Form::kComposite, ReverseSequence);
}

}  // namespace opf
