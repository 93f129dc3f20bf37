#include <algorithm>

#include "frontend/lowerings/families.h"
#include "frontend/lowerings/windows.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

WindowGeometry MeasurePool(OnnxOp& op, Expr x) {
  const Kernel kernel = ReadKernel(op, PerAxis(op, "kernel_shape", SpatialRank(x), 1));
  return PlaceWindows(kernel, x.shape(), op.Flag("ceil_mode"));
}

Expr PoolWindows(Op reduce, Expr x, const WindowGeometry& geometry, Expr fill) {
  const Expr identity = x.builder().Constant(ReduceIdentity(reduce, x.dtype()));
  const Expr windows = SlidingWindows(x, geometry, fill, identity);
  const Ints axes = Range(x.rank(), windows.rank());
  return Squeeze(Reduce(reduce, windows, axes), axes);
}

// For each element of `x`, its number when the spatial axes count in column-major order.
Expr ColumnMajorNumbers(Expr x) {
  Shape shape = x.shape();
  Ints order = Range(0, x.rank());
  std::reverse(shape.begin() + 2, shape.end());
  std::reverse(order.begin() + 2, order.end());
  return Transpose(x.builder().Iota(shape), order);
}

Results MaxPool(OnnxOp& op) {
  const Expr x = op.input();
  const WindowGeometry geometry = MeasurePool(op, x);
  const Expr lowest = op.builder().Constant(ReduceIdentity(Op::kReduceMax, x.dtype()));
  const Expr largest = PoolWindows(Op::kReduceMax, x, geometry, lowest);
  if (!op.has_output(1)) return largest;

  const Expr windows = SlidingWindows(x, geometry, lowest, lowest);
  const Ints axes = Range(x.rank(), windows.rank());
  Expr is_largest = Apply(Op::kEqual, windows, Unsqueeze(largest, axes));
  if (IsFloat(x.dtype())) is_largest = Apply(Op::kOr, is_largest, Apply(Op::kIsNaN, windows));
  const Expr never = op.builder().Size(Product(x.shape()));
  const Expr numbers = SlidingWindows(op.builder().Iota(x.shape()), geometry, never, never);
  const Expr first = Squeeze(Reduce(Op::kReduceMin, Where(is_largest, numbers, never), axes), axes);
  if (!op.Flag("storage_order")) return {largest, first};
  return {largest, Take(Reshape(ColumnMajorNumbers(x), {Product(x.shape())}), {first})};
}

// The p-norm of the elements that `sum` adds up.
Expr Norm(OnnxOp& op, const std::function<Expr(Expr)>& sum) {
  const Expr x = op.input();
  const auto p = static_cast<double>(op.Positive("p", 2));
  if (p == 1) return sum(Apply(Op::kAbs, x));
  if (p == 2) return Apply(Op::kSqrt, sum(x * x));
  return Apply(Op::kPow, sum(Apply(Op::kPow, Apply(Op::kAbs, x), p)), 1 / p);
}

Expr LpPool(OnnxOp& op) {
  return Norm(
      op, [&](Expr x) { return PoolWindows(Op::kReduceSum, x, MeasurePool(op, x), x.Literal(0)); });
}

}  // namespace

Expr AverageWindows(OnnxOp& op, Expr x) {
  const WindowGeometry geometry = MeasurePool(op, x);
  const Expr sum = PoolWindows(Op::kReduceSum, x, geometry, x.Literal(0));
  const Shape none(x.rank(), 0);
  const bool counts_pads = op.Flag("count_include_pad");
  if (geometry.overhang == none &&
      (counts_pads || (geometry.before == none && geometry.after == none))) {
    return sum / static_cast<double>(Product(op.IntList("kernel_shape")));
  }
  Shape plane = x.shape();
  plane[0] = plane[1] = 1;
  const Expr ones = Expand(x.Literal(1), plane);
  return sum / PoolWindows(Op::kReduceSum, ones, geometry, x.Literal(counts_pads ? 1 : 0));
}

void AddPools(LoweringTable& table) {
  table.Add("MaxPool", Form::kComposite, MaxPool);
  table.Add("AveragePool", Form::kWidened,
            [](OnnxOp& op) { return AverageWindows(op, op.input()); });
  table.Add("LpPool", Form::kWidened, LpPool);
  table.Add("GlobalAveragePool", Form::kWidened,
            [](OnnxOp& op) { return Mean(op.input(), Range(2, op.input().rank())); });
  table.Add("GlobalMaxPool", Form::kComposite, [](OnnxOp& op) {
    return Reduce(Op::kReduceMax, op.input(), Range(2, op.input().rank()));
  });
  table.Add("GlobalLpPool", Form::kWidened,
            [](OnnxOp& op) { return Norm(op, [](Expr x) { return Sum(x, Range(2, x.rank())); }); });
}

}  // namespace opf
