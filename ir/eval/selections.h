// A search that has no kernel. It gives i64 indices, as many as the data calls for.
#pragma once

#include <vector>

#include "ir/tensor/tensor.h"

namespace opf {

// Of the distinct slices along `axis`, in ascending order or else as they first appear: where each
// first appears, which of them each slice of `x` is, and how often each appears.
std::vector<Tensor> UniqueSlices(const Tensor& x, int64_t axis, bool sorted);

}  // namespace opf
