#include <algorithm>

#include "ir/eval/evaluator.h"
#include "ir/onnx/lowerings/families.h"

namespace opf {
namespace {

// Where the windows of a pool lie. Pads are given for every axis of the input.
struct PoolGeometry {
  std::vector<WindowAxis> windows;
  Shape before, after;
  Shape overhang;  // What `ceil_mode` adds beyond `after`.
};

Ints PerAxis(OnnxOp& op, std::string_view name, size_t count, int64_t least) {
  Ints values = op.IntList(name, Ints(count, least));
  if (values.size() != count || std::ranges::any_of(values, [&](int64_t v) { return v < least; })) {
    throw InvalidInput("its ", name, " ", ToString(values), " do not fit ", op.input()->type);
  }
  return values;
}

PoolGeometry MeasurePool(OnnxOp& op) {
  const Expr x = op.input();
  if (x.rank() < 3) throw InvalidInput(x->type, " has no spatial axes");
  const size_t spatial = x.rank() - 2;
  const Ints sizes = PerAxis(op, "kernel_shape", spatial, 1);
  const Ints strides = PerAxis(op, "strides", spatial, 1);
  const Ints dilations = PerAxis(op, "dilations", spatial, 1);
  const Ints pads = PerAxis(op, "pads", 2 * spatial, 0);
  const std::string auto_pad = op.String("auto_pad", "NOTSET");
  PoolGeometry geometry{{}, {0, 0}, {0, 0}, {0, 0}};
  for (size_t i = 0; i < spatial; ++i) {
    const auto axis = static_cast<int64_t>(i + 2);
    const Dim& extent = x.dim(axis);
    const int64_t stride = strides[i];
    const Dim span = Dim(sizes[i] - 1) * dilations[i] + 1;
    Dim before = auto_pad == "VALID" ? 0 : pads[i];
    Dim after = auto_pad == "VALID" ? 0 : pads[spatial + i];
    if (auto_pad.starts_with("SAME")) {
      const Dim total =
          Max((FloorDiv(extent + (stride - 1), stride) - 1) * stride + span - extent, 0);
      before = FloorDiv(auto_pad == "SAME_UPPER" ? total : total + 1, 2);
      after = total - before;
    }
    const Dim room = before + extent + after - span;
    Dim count = FloorDiv(room, stride) + 1;
    if (op.Flag("ceil_mode") && !auto_pad.starts_with("SAME")) {
      // A window that would start beyond the input is dropped.
      count = FloorDiv(room + (stride - 1), stride) + 1;
      if (((count - 1) * stride - before - extent).constant() >= 0) count = count - 1;
      geometry.overhang.push_back(Max((count - 1) * stride - room, 0));
    } else {
      geometry.overhang.emplace_back(0);
    }
    geometry.windows.push_back({axis, count, sizes[i], stride, dilations[i]});
    geometry.before.push_back(before);
    geometry.after.push_back(after);
  }
  return geometry;
}

Expr PoolWindows(Op reduce, Expr x, const PoolGeometry& geometry, Expr fill) {
  const Expr identity = x.builder().Constant(ReduceIdentity(reduce, x.dtype()));
  const Expr padded = Pad(Pad(x, geometry.before, geometry.after, fill), Shape(x.rank(), 0),
                          geometry.overhang, identity);
  const Expr windows = Window(padded, geometry.windows);
  const Ints axes = Range(x.rank(), windows.rank());
  return Squeeze(Reduce(reduce, windows, axes), axes);
}

Expr MaxPool(OnnxOp& op) {
  const Expr x = op.input();
  const Expr lowest = op.builder().Constant(ReduceIdentity(Op::kReduceMax, x.dtype()));
  return PoolWindows(Op::kReduceMax, x, MeasurePool(op), lowest);
}

Expr AveragePool(OnnxOp& op) {
  const Expr x = op.input();
  const PoolGeometry geometry = MeasurePool(op);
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

}  // namespace

void AddPools(LoweringTable& table) {
  table.Add("MaxPool", Form::kComposite, MaxPool);
  table.Add("AveragePool", Form::kWidened, AveragePool);
  table.Add("GlobalAveragePool", Form::kWidened,
            [](OnnxOp& op) { return Mean(op.input(), Range(2, op.input().rank())); });
  table.Add("GlobalMaxPool", Form::kComposite, [](OnnxOp& op) {
    return Reduce(Op::kReduceMax, op.input(), Range(2, op.input().rank()));
  });
}

}  // namespace opf
