// A depthwise convolution behind a narrow 16-bit GEMM whose rows are pixels, in front of one,
// between two, or alone. Elementwise work may lie between them, and behind the last.
#pragma once

#include <vector>

#include "codegen/depthwise/tilings.h"
#include "codegen/matmul/operands.h"
#include "codegen/scalar/scalar_program.h"
#include "passes/fusion/refusal.h"

namespace opf {

struct DepthwiseSchedule {
  const Value* sums;  // A GEMM's, if there is one.
  DepthwiseProblem problem;
  TensorMap pixels;
  std::optional<TensorMap> expansion, projection;
  // Of the functions that kernels/matmul/depthwise.cuh takes.
  ScalarProgram taps, activate, finish, project;
  std::vector<DepthwiseTiling> tilings;
  Cost cost;
};

// Whether a pointwise convolution would get one into its epilogue, if it ran as a GEMM.
bool FeedsDepthwise(const Node& pointwise, const PassOptions& options);
// Likewise into its kernel, in front of it.
bool ProjectsDepthwise(const Node& pointwise, const PassOptions& options);

const Node* FindDepthwise(const Region& region);  // Null if it has none.
OrRefusal<DepthwiseSchedule> ScheduleDepthwise(const Region& region, const PassOptions& options);

std::vector<KernelCall> EmitDepthwise(const Region& region, const DepthwiseSchedule& schedule,
                                      EmitterKind emitter, const PassOptions& options);

}  // namespace opf
