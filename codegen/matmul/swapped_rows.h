// A model that has its batch first may swap it behind the sequence for each attention, as PyTorch's
// MultiheadAttention does.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

// Moves such a swap past the projection, to where attention reads and stores through it. The
// projections can then take the norm and the residual sum.
Rule SwappedRowsRule();

}  // namespace opf
