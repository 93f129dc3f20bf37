// A GEMM's kernel is one of two hand-written main loops, given a tile's shape and an epilogue.
#pragma once

#include <vector>

#include "codegen/matmul/schedule.h"

namespace opf {

std::vector<KernelCall> EmitGemm(const Region& region, const GemmSchedule& schedule,
                                 const PassOptions& options);

std::vector<KernelCall> EmitPackedGemm(const Region& region, const GemmSchedule& schedule,
                                       const PassOptions& options);

}  // namespace opf
