#pragma once

#include <functional>

#include "ir/graph/builder.h"
#include "passes/pass.h"

namespace opf {

// Moves axis 1 behind the other axes of an image of `image_rank`. Axes beyond those stay.
Ints ToLast(int64_t image_rank, int64_t rank);

// Whether `node` can do the same with the axes of its operands in another order.
bool TakesAnyLayout(const Node& node);

// Gives `conv` of an image with its channels last as a matmul, whose result has them last too.
using ConvAsMatMul = std::function<Expr(Expr image)>;
// Gives an empty function if the convolution is better left as it is.
using ChooseMatMul = std::function<ConvAsMatMul(const Node& conv, const PassOptions& options)>;

// Keeps the images between convolutions with their channels last, where a gather loads 16 bytes at
// once and a 1 x 1 convolution is a matmul. What is left of the change is a Transpose in front of
// and behind each convolution, which kernels read and store through. Returns whether there is any.
bool PutChannelsLast(Graph& graph, PassContext& context, const ChooseMatMul& choose_matmul);

}  // namespace opf
