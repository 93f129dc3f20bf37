// Computations that have no kernel and run on the CPU. Floats may arrive wider than the graph says,
// so each takes its types from its operands.
#pragma once

#include "ir/tensor/tensor.h"

namespace opf {

// Of the matrices in the last two axes.
Tensor Determinants(const Tensor& matrices);

}  // namespace opf
