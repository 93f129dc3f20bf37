// The kernel that moves a loop's state, counts its iterations, and tells a CUDA graph if it goes
// on.
#pragma once

#include <optional>
#include <span>

#include "ir/plan/plan.h"
#include "runtime/cuda/graph_builder.h"

namespace opf {

const KernelCall& LoopEdgeKernel();

struct LoopControl {
  cudaGraphConditionalHandle handle = 0;
  int64_t* fault = nullptr;
  bool holds_loops = false;  // It must end when one of those turns out to be endless.
};

// Calls `start` for each launch that crosses the edge, in order. `addresses` are the plan's.
void CrossEdge(const Plan& plan, const LoopEdge& edge, std::span<void* const> addresses,
               const std::optional<LoopControl>& control,
               absl::FunctionRef<void(cudaLaunchConfig_t, void** parameters)> start);

}  // namespace opf
