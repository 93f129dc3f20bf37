// Computations that have no kernel and run on the CPU. Floats may arrive wider than the graph says,
// so each takes its types from its operands.
#pragma once

#include "ir/tensor/tensor.h"

namespace opf {

enum class ScatterMode { kReplace, kAdd, kMultiply, kMax, kMin };

// Combines row i of the matrix `updates` into row `rows[i]` of a copy of the matrix `data`, in
// order.
Tensor ScatterRows(const Tensor& data, const Tensor& rows, const Tensor& updates, ScatterMode mode);

// The positions of the k largest or smallest elements of the last axis, best first. Of equal
// elements the first wins, and NaN is larger than any number.
Tensor TopPositions(const Tensor& data, int64_t k, bool largest);

// Of the matrices in the last two axes.
Tensor Determinants(const Tensor& matrices);

struct RoiAlignOptions {
  int64_t height, width;  // Of the result.
  int64_t samples;        // For each bin and axis; zero for one sample per input pixel.
  double scale;
  bool half_pixel;
  bool average;
};

// `images` is [N, C, H, W], `boxes` is [R, 4], and `image_numbers` is [R].
Tensor AlignRois(const Tensor& images, const Tensor& boxes, const Tensor& image_numbers,
                 const RoiAlignOptions& options);

}  // namespace opf
