// The generated code that every main loop of a GEMM calls with its sums.
#pragma once

#include <string>

#include "codegen/matmul/schedule.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {

// Those of `Tile` that describe the two below.
std::string SubtileMembersSource(const GemmSchedule& gemm);
// These define `transform` and `epilogue`.
std::string TransformSource(const GemmSchedule& gemm, KernelWriter& writer);
std::string SubtileEpilogueSource(const GemmSchedule& gemm, KernelWriter& writer);

// Also hands all that `program` stores to the bound, if there is one.
ScalarProgram Watched(const GemmSchedule& gemm, ScalarProgram program);

}  // namespace opf
