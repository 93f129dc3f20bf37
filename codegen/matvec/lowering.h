// A matmul of weights with so few rows that tensor cores would idle, as in decoding.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

bool WantsMatVec(const Node& matmul, const PassOptions& options);

// Gives such a matmul the form [rows, k] x [columns, k], with fp32 sums, and Role::kMatVec.
Rule MatVecRule();

}  // namespace opf
