// Computations whose results' sizes depend on the data. They run on the host, and give i64 indices.
#pragma once

#include <optional>
#include <vector>

#include "ir/tensor/tensor.h"

namespace opf {

// [rank, count]: the coordinates of the elements that are not zero, in row-major order.
Tensor NonZeroIndices(const Tensor& mask);

// Of the distinct slices along `axis`, in ascending order or else as they first appear: where each
// first appears, which of them each slice of `x` is, and how often each appears.
std::vector<Tensor> UniqueSlices(const Tensor& x, int64_t axis, bool sorted);

struct Suppression {
  bool centered = false;  // A box is its centre and size, not two corners.
  int64_t max_per_class = 0;
  double iou_threshold = 0;
  std::optional<double> score_threshold;
};

// [count, 3]: the batch, class and index of each box that overlaps no better one too much.
// `boxes` is [batches, boxes, 4] and `scores` [batches, classes, boxes].
Tensor SelectBoxes(const Tensor& boxes, const Tensor& scores, const Suppression& rule);

}  // namespace opf
