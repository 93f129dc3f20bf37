#include "frontend/lowerings/windows.h"

#include <algorithm>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

// The pads that give ceil(extent / stride) windows.
KernelAxis PadToSame(KernelAxis axis, const Dim& extent, AutoPad auto_pad) {
  const Dim count = FloorDiv(extent + (axis.stride - 1), axis.stride);
  const Dim total = Max((count - 1) * axis.stride + axis.span() - extent, 0);
  axis.before = FloorDiv(auto_pad == AutoPad::kSameUpper ? total : total + 1, 2);
  axis.after = total - axis.before;
  return axis;
}

// Sums [..., kernel, windows] into [..., size].
Expr OverlapAddLast(Expr x, const KernelAxis& axis, const Dim& size) {
  const Expr zero = x.Literal(0);
  const Shape outer = DimsOf(x, 0, x.rank() - 2);
  const Dim spaced = x.dim(-1) * axis.stride;
  const Dim length = spaced + axis.span() - 1;
  x = PadAxis(Unsqueeze(x, {-1}), -1, 0, axis.stride - 1, zero);
  x = Reshape(x, Join(outer, {axis.size, spaced}));
  // Rows written `dilation` longer than they are read each move right by that much.
  x = PadAxis(x, -1, 0, length + axis.dilation - spaced, zero);
  x = Reshape(x, Join(outer, {x.dim(-2) * x.dim(-1)}));
  x = Reshape(Slice(x, -1, 0, length * axis.size), Join(outer, {axis.size, length}));
  x = PadAxis(x, -1, axis.before * -1, axis.before + size - length, zero);
  return Squeeze(Sum(x, {-2}), {-2});
}

}  // namespace

Shape WindowGeometry::Counts() const {
  Shape counts;
  for (const WindowAxis& window : windows) counts.push_back(window.count);
  return counts;
}

size_t SpatialRank(Expr x) {
  if (x.rank() < 3) throw InvalidInput(x->type, " has no spatial axes");
  return x.rank() - 2;
}

Ints PerAxis(OnnxOp& op, std::string_view name, size_t count, int64_t least) {
  Ints values = op.IntList(name, Ints(count, least));
  if (values.size() != count || std::ranges::any_of(values, [&](int64_t v) { return v < least; })) {
    throw InvalidInput("its ", name, " ", ToString(values), " do not fit ", op.input()->type);
  }
  return values;
}

Kernel ReadKernel(OnnxOp& op, const Ints& sizes) {
  const size_t rank = sizes.size();
  const std::string auto_pad =
      op.Choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  const Ints strides = PerAxis(op, "strides", rank, 1);
  const Ints dilations = PerAxis(op, "dilations", rank, 1);
  const Ints pads = auto_pad == "NOTSET" ? PerAxis(op, "pads", 2 * rank, 0) : Ints(2 * rank, 0);
  Kernel kernel;
  if (auto_pad == "SAME_UPPER") kernel.auto_pad = AutoPad::kSameUpper;
  if (auto_pad == "SAME_LOWER") kernel.auto_pad = AutoPad::kSameLower;
  for (size_t i = 0; i < rank; ++i) {
    if (sizes[i] < 1) throw InvalidInput("its kernel ", ToString(sizes), " is empty");
    kernel.axes.push_back({sizes[i], strides[i], dilations[i], pads[i], pads[rank + i]});
  }
  return kernel;
}

WindowGeometry PlaceWindows(const Kernel& kernel, const Shape& input, bool ceil_mode) {
  const bool same = kernel.auto_pad != AutoPad::kNone;
  WindowGeometry geometry{{}, {0, 0}, {0, 0}, {0, 0}};
  for (KernelAxis axis : kernel.axes) {
    const int64_t position = std::ssize(geometry.before);
    const Dim& extent = input.at(position);
    if (same) axis = PadToSame(axis, extent, kernel.auto_pad);
    const Dim room = axis.before + extent + axis.after - axis.span();
    Dim count = FloorDiv(room, axis.stride) + 1;
    Dim overhang = 0;
    if (ceil_mode && !same) {
      // A window that would start beyond the input is dropped.
      count = FloorDiv(room + (axis.stride - 1), axis.stride) + 1;
      if (((count - 1) * axis.stride - axis.before - extent).constant() >= 0) count = count - 1;
      overhang = Max((count - 1) * axis.stride - room, 0);
    }
    geometry.windows.push_back({position, count, axis.size, axis.stride, axis.dilation});
    geometry.before.push_back(axis.before);
    geometry.after.push_back(axis.after);
    geometry.overhang.push_back(overhang);
  }
  return geometry;
}

Expr SlidingWindows(Expr x, const WindowGeometry& geometry, Expr fill, Expr beyond) {
  const Expr padded = Pad(x, geometry.before, geometry.after, fill);
  return Window(Pad(padded, Shape(x.rank(), 0), geometry.overhang, beyond), geometry.windows);
}

Expr OverlapAdd(Expr columns, const Kernel& kernel, const Shape& sizes) {
  const int64_t rank = std::ssize(sizes);
  for (int64_t i = 0; i < rank; ++i) {
    // The finished axes collect at the end.
    columns = MoveAxis(MoveAxis(columns, 1, -1), rank - i, -1);
    columns = OverlapAddLast(columns, kernel.axes[i], sizes[i]);
  }
  return columns;
}

}  // namespace opf
