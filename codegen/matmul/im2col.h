// A convolution of an image with many channels, stored last, as a matmul whose rows are the image's
// windows. Hopper's TMA loads those as it does a matrix, so they are never stored.
#pragma once

#include <optional>

#include "codegen/matmul/problem.h"
#include "ir/graph/builder.h"
#include "ir/plan/plan.h"
#include "passes/pass.h"

namespace opf {

// A sequence is an image of one row.
ConvShape AsPlanar(const Node& conv);
Expr PlanarFilters(Builder& builder, const Node& conv, DType dtype);
// The sizes of its input, with the channels last.
Ints ImageOf(const ConvShape& shape);
bool IsPointwise(const ConvShape& shape);
// Whether TMA can load the windows of a convolution along two or three axes.
bool FitsWindowMatrix(const ConvShape& shape, DType dtype);
bool FitsTma(const TensorMap::Windows& windows, DType dtype);
std::optional<PatchProblem> PatchesOf(const TensorMap::Windows& windows, GemmForm form);
// With all that the windows of `shape` reach beyond it. Its spatial axes begin at `first_axis`.
Expr WithMargins(Expr image, const ConvShape& shape, int first_axis, Expr fill);
// Those windows, with zeros in the margins.
Expr PaddedWindows(Expr image, const ConvShape& shape, int first_axis);
// The two operands, with K last. `image` has its channels last, and `filters` are as in ONNX.
Expr WindowRows(Expr image, const ConvShape& shape);
Expr FilterRows(Expr filters);

// A pool or a norm, which the convolution's own kernel takes as its epilogue.
bool LeadsToReduction(const Node& conv);
// Whether `conv` can be such a matmul, and is faster as one than in the convolution's own kernel.
bool SuitsWindowMatrix(const Node& conv, const PassOptions& options);
// `image` and the result have their channels last.
Expr MultiplyWindows(const Node& conv, Expr image, const PassOptions& options);

struct WindowMatrix {
  TensorMap::Windows windows;
  int nodes;  // Between the image and the matrix.
  // They may take some of its channels only.
  int64_t first_channel = 0, spare_channels = 0;
};
// Recognizes the first operand of such a matmul, also as the slices of split-K, [slices, rows, k /
// slices].
std::optional<WindowMatrix> AsWindowMatrix(const Value* operand);

}  // namespace opf
