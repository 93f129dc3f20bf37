#include <algorithm>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

Expr Crop(Expr x, int64_t axis, const Dim& before, const Dim& after) {
  const Dim first = Max(before * -1, 0);
  return Slice(x, axis, first, x.dim(axis) - first + Min(after, 0));
}

// Pads with elements of the axis itself.
Expr Extend(Expr x, int64_t axis, const Dim& before, const Dim& after, std::string_view mode) {
  if (before == 0 && after == 0) return x;
  Builder& builder = x.builder();
  const Dim size = x.dim(axis);
  if (size == 0) throw InvalidInput("the empty axis ", axis, " has nothing to pad with");
  const Expr positions = builder.Iota({before + size + after}) - builder.Size(before);
  if (mode == "edge") {
    return GatherAlong(x, axis,
                       Apply(Op::kMin, Apply(Op::kMax, positions, 0), builder.Size(size - 1)));
  }
  const Expr period = builder.Size(mode == "wrap" ? size : Max(size * 2 - 2, 1));
  const Expr phase = Apply(Op::kMod, positions, period);
  return GatherAlong(x, axis, mode == "wrap" ? phase : Apply(Op::kMin, phase, period - phase));
}

Expr PadOp(OnnxOp& op) {
  Expr x = op.input();
  const Shape pads = op.has_input(1) ? op.InputDims(1) : ToShape(op.IntList("pads"));
  const Ints axes = op.has_input(3) ? op.InputInts(3) : Range(0, x.rank());
  if (pads.size() != 2 * axes.size()) {
    throw InvalidInput("its pads ", ToString(pads), " do not fit ", axes.size(), " axes");
  }
  const std::string mode = op.Choice("mode", {"constant", "reflect", "edge", "wrap"});
  Shape before(x.rank(), 0);
  Shape after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = x.Axis(axes[i]);
    x = Crop(x, axis, pads[i], pads[axes.size() + i]);
    before[axis] = Max(pads[i], 0);
    after[axis] = Max(pads[axes.size() + i], 0);
  }
  if (mode == "constant") {
    return Pad(x, before, after,
               op.has_input(2) ? Reshape(op.input(2), {}) : x.Literal(op.Float("value", 0)));
  }
  for (int axis = 0; axis < x.rank(); ++axis) x = Extend(x, axis, before[axis], after[axis], mode);
  return x;
}

Expr CenterCropPad(OnnxOp& op) {
  Expr x = op.input();
  const Ints sizes = op.InputInts(1);
  const Ints axes = op.IntList("axes", Range(0, x.rank()));
  if (sizes.size() != axes.size()) throw InvalidInput("it needs one size for each axis");
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t growth = (sizes[i] - x.dim(axes[i])).constant();
    x = PadAxis(x, axes[i], growth / 2, growth - growth / 2, x.Literal(0));
  }
  return x;
}

}  // namespace

Expr PadAxis(Expr x, int64_t axis, const Dim& before, const Dim& after, Expr fill) {
  Shape leading(x.rank(), 0);
  Shape trailing(x.rank(), 0);
  leading[x.Axis(axis)] = Max(before, 0);
  trailing[x.Axis(axis)] = Max(after, 0);
  const Expr padded = Pad(x, leading, trailing, fill);
  return Slice(padded, axis, Max(before * -1, 0), before + x.dim(axis) + after);
}

void AddPadding(LoweringTable& table) {
  table.Add("Pad", Form::kComposite, PadOp);
  table.Add("CenterCropPad", Form::kComposite, CenterCropPad);
}

}  // namespace opf
