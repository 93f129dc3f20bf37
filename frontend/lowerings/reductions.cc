#include <algorithm>
#include <limits>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

// Integers take part in a logarithm or a root as doubles.
Expr InFloats(Expr x, const std::function<Expr(Expr)>& function) {
  return IsFloat(x.dtype()) ? function(x) : Cast(function(Cast(x, DType::kF64)), x.dtype());
}

Expr LogSumExp(Expr x, const Ints& axes) {
  const Expr largest = Reduce(Op::kReduceMax, x, axes);
  if (largest.shape() == x.shape()) return x;
  // An infinite maximum would turn every difference into NaN.
  const Expr is_finite =
      Apply(Op::kLess, Apply(Op::kAbs, largest), std::numeric_limits<double>::infinity());
  const Expr shift = Where(is_finite, largest, x.Literal(0));
  return Apply(Op::kLog, Sum(Apply(Op::kExp, x - shift), axes)) + shift;
}

using Reduction = Expr (*)(Expr, const Ints&);

Expr LowerReduction(OnnxOp& op, Reduction reduce) {
  const Expr x = op.input();
  Ints axes = op.IntListOrInput("axes", 1);
  if (axes.empty() && !op.Flag("noop_with_empty_axes")) axes = Range(0, x.rank());
  const Expr result = reduce(x, axes);
  return op.Flag("keepdims", true) ? result : Squeeze(result, axes);
}

Expr LowerArgExtreme(OnnxOp& op, Op reduce) {
  const int64_t axis = op.Int("axis", 0);
  const Expr result = ArgExtreme(op.input(), axis, reduce, op.Flag("select_last_index"));
  return op.Flag("keepdims", true) ? result : Squeeze(result, {axis});
}

// Before opset 13 these operators take everything from `axis` on as one row.
Ints RowAxes(OnnxOp& op) {
  const Expr x = op.input();
  if (op.opset() >= 13) return {x.Axis(op.Int("axis", -1))};
  return Range(x.Axis(op.Int("axis", 1)), x.rank());
}

Expr LogSoftmax(OnnxOp& op) {
  const Ints axes = RowAxes(op);
  const Expr shifted = op.input() - Reduce(Op::kReduceMax, op.input(), axes);
  return shifted - Apply(Op::kLog, Sum(Apply(Op::kExp, shifted), axes));
}

Expr Hardmax(OnnxOp& op) {
  const Expr x = op.input();
  const Ints axes = RowAxes(op);
  Shape rows = x.shape();
  rows[axes[0]] = Product(std::span(x.shape()).subspan(axes[0], axes.size()));
  rows.erase(rows.begin() + axes[0] + 1, rows.begin() + axes.back() + 1);
  const Expr flat = Reshape(x, rows);
  const Expr chosen = Apply(Op::kEqual, Positions(flat, axes[0]),
                            ArgExtreme(flat, axes[0], Op::kReduceMax, /*last=*/false));
  return Reshape(Cast(chosen, x.dtype()), x.shape());
}

}  // namespace

Expr ArgExtreme(Expr x, int64_t axis, Op reduce, bool last) {
  Expr is_extreme = Apply(Op::kEqual, x, Reduce(reduce, x, {axis}));
  if (IsFloat(x.dtype())) is_extreme = Apply(Op::kOr, is_extreme, Apply(Op::kIsNaN, x));
  const Expr never = x.builder().Size(last ? Dim(-1) : x.dim(axis));
  return Reduce(last ? Op::kReduceMax : Op::kReduceMin,
                Where(is_extreme, Positions(x, axis), never), {axis});
}

Expr Sum(Expr x, const Ints& axes) { return Reduce(Op::kReduceSum, x, axes); }

Expr Mean(Expr x, const Ints& axes) {
  Dim count = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto names_it = [&](int64_t given) { return x.Axis(given) == axis; };
    if (std::ranges::any_of(axes, names_it)) count = count * x.dim(axis);
  }
  if (count == 1) return x;
  const DType wide = IsSigned(x.dtype()) ? DType::kI64 : x.dtype();
  return Cast(Sum(Cast(x, wide), axes) / Cast(x.builder().Size(count), wide), x.dtype());
}

Expr Softmax(Expr x, const Ints& axes) {
  const Expr exponential = Apply(Op::kExp, x - Reduce(Op::kReduceMax, x, axes));
  // The sum lies between 1 and the row's length, so its reciprocal is safe.
  return exponential * Apply(Op::kReciprocal, Sum(exponential, axes));
}

void AddReductions(LoweringTable& table) {
  const auto add = [&](const std::string& name, Form form, Reduction reduce) {
    table.Add(name, form, [reduce](OnnxOp& op) { return LowerReduction(op, reduce); });
  };
  add("ReduceSum", Form::kWidened, Sum);
  add("ReduceMean", Form::kWidened, Mean);
  add("ReduceProd", Form::kWidened,
      [](Expr x, const Ints& axes) { return Reduce(Op::kReduceProd, x, axes); });
  add("ReduceMax", Form::kComposite,
      [](Expr x, const Ints& axes) { return Reduce(Op::kReduceMax, x, axes); });
  add("ReduceMin", Form::kComposite,
      [](Expr x, const Ints& axes) { return Reduce(Op::kReduceMin, x, axes); });
  add("ReduceSumSquare", Form::kWidened, [](Expr x, const Ints& axes) { return Sum(x * x, axes); });
  add("ReduceL1", Form::kWidened,
      [](Expr x, const Ints& axes) { return Sum(Apply(Op::kAbs, x), axes); });
  add("ReduceL2", Form::kWidened, [](Expr x, const Ints& axes) {
    return InFloats(x, [&](Expr v) { return Apply(Op::kSqrt, Sum(v * v, axes)); });
  });
  add("ReduceLogSum", Form::kWidened, [](Expr x, const Ints& axes) {
    return InFloats(x, [&](Expr v) { return Apply(Op::kLog, Sum(v, axes)); });
  });
  add("ReduceLogSumExp", Form::kWidened, [](Expr x, const Ints& axes) {
    return InFloats(x, [&](Expr v) { return LogSumExp(v, axes); });
  });
  table.Add("ArgMax", Form::kComposite,
            [](OnnxOp& op) { return LowerArgExtreme(op, Op::kReduceMax); });
  table.Add("ArgMin", Form::kComposite,
            [](OnnxOp& op) { return LowerArgExtreme(op, Op::kReduceMin); });
  table.Add("Softmax", Form::kWidened, [](OnnxOp& op) { return Softmax(op.input(), RowAxes(op)); });
  table.Add("LogSoftmax", Form::kWidened, LogSoftmax);
  table.Add("Hardmax", Form::kComposite, Hardmax);
}

}  // namespace opf
