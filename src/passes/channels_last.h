#pragma once

#include "passes/pass.h"

namespace opf {

// Keeps the images between convolutions with their channels last, where a gather loads 16 bytes at
// once and a 1 x 1 convolution is a matmul. What is left of the change is a Transpose in front of
// and behind each convolution, which kernels read and store through. Returns whether there is any.
bool PutChannelsLast(Graph& graph, PassContext& context);

}  // namespace opf
