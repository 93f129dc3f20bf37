#pragma once

#include "passes/pass.h"

namespace opf {

// Moves axis 1 behind the other axes of an image of `image_rank`. Axes beyond those stay.
Ints ToLast(int64_t image_rank, int64_t rank);

// Keeps the images between convolutions with their channels last, where a gather loads 16 bytes at
// once and a 1 x 1 convolution is a matmul. What is left of the change is a Transpose in front of
// and behind each convolution, which kernels read and store through. Returns whether there is any.
bool PutChannelsLast(Graph& graph, PassContext& context);

}  // namespace opf
