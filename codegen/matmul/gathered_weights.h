// A matmul in which each row gathers its own matrix of weights, as a token does in a mixture of
// experts. The gathered weights are never stored: a few rows read theirs in place, and many are
// sorted into tiles of one matrix each, for a grouped GEMM.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

// It adds sorts, so it comes before those are lowered.
Rule GatheredWeightsRule();

}  // namespace opf
