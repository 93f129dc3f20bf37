// The passes that bring primitives into the forms that the emitters take.
#pragma once

#include "passes/pass.h"

namespace opf {

// Lays out images, and makes a fusion of each convolution that our kernel should take.
Pass TileConvolutionsPass();
// Makes a fusion of each attention, chooses between our GEMM and the library's, and cuts up what is
// too large for a kernel.
Pass LegalizePass();

}  // namespace opf
