// The geometry of sliding windows, which pools and convolutions share.
#pragma once

#include "frontend/import/onnx_op.h"

namespace opf {

// What the attributes of an operator say about one spatial axis.
struct KernelAxis {
  int64_t size;
  int64_t stride;
  int64_t dilation;
  Dim before, after;  // The declared pads.

  Dim span() const { return Dim(size - 1) * dilation + 1; }
};

enum class AutoPad { kNone, kSameUpper, kSameLower };

struct Kernel {
  std::vector<KernelAxis> axes;
  AutoPad auto_pad = AutoPad::kNone;
};

// The number of axes after the batch and the channels, which is at least one.
size_t SpatialRank(Expr x);
// A list attribute of `count` values, none below `least`, which is also the default.
Ints PerAxis(OnnxOp& op, std::string_view name, size_t count, int64_t least);
Kernel ReadKernel(OnnxOp& op, const Ints& sizes);

// Where the windows lie on an input. Pads are given for every axis of the input.
struct WindowGeometry {
  std::vector<WindowAxis> windows;
  Shape before, after;
  Shape overhang;  // What `ceil_mode` adds beyond `after`.

  // The number of windows on each spatial axis.
  Shape Counts() const;
};

WindowGeometry PlaceWindows(const Kernel& kernel, const Shape& input, bool ceil_mode = false);

// [N, C, windows..., kernel...]. The pads hold `fill`, and the overhang `beyond`.
Expr SlidingWindows(Expr x, const WindowGeometry& geometry, Expr fill, Expr beyond);

// The reverse: sums [B, kernel..., windows...] into [B, sizes...]. On each axis the result begins
// `before` elements into the first window.
Expr OverlapAdd(Expr columns, const Kernel& kernel, const Shape& sizes);

}  // namespace opf
