// A narrow 16-bit GEMM whose rows are pixels, with a depthwise convolution in its epilogue.
// Elementwise work may lie between the two, and behind them.
#pragma once

#include <vector>

#include "codegen/depthwise/tilings.h"
#include "codegen/matmul/operands.h"
#include "codegen/scalar/scalar_program.h"
#include "passes/fusion/refusal.h"

namespace opf {

struct DepthwiseSchedule {
  const Value* sums;  // The GEMM's.
  DepthwiseProblem problem;
  std::vector<TensorMap> operands;
  // Of the functions that kernels/matmul/depthwise.cuh takes.
  ScalarProgram taps, activate, finish;
  std::vector<DepthwiseTiling> tilings;
  Cost cost;
};

// Whether a pointwise convolution would get one into its epilogue, if it ran as a GEMM.
bool FeedsDepthwise(const Node& pointwise, const PassOptions& options);

bool HasDepthwise(const Region& region);
OrRefusal<DepthwiseSchedule> ScheduleDepthwise(const Region& region, const Node& gemm,
                                               const PassOptions& options);

std::vector<KernelCall> EmitDepthwise(const Region& region, const DepthwiseSchedule& schedule,
                                      const PassOptions& options);

}  // namespace opf
