// Rules that give matmuls to our GEMM.
#pragma once

#include <vector>

#include "passes/rewrite/rewriter.h"

namespace opf {

std::vector<Rule> GemmRules();

// The result of the MatMul that `r` rewrites, from its wide sums in any shape.
Expr ScaledAndBiased(Rewriter& r, Expr sums);

}  // namespace opf
