// The tiles of a convolution that a GEMM reads from patches. See kernels/matmul/patches.cuh.
#pragma once

#include "codegen/matmul/tilings.h"

namespace opf {

// The best of each kind, still without boxes. None if the problem has no patches.
std::vector<GemmTiling> PatchTilings(const GemmProblem& problem, const PassOptions& options);

}  // namespace opf
