#include "runtime/loop_edge.h"

#include <algorithm>
#include <array>

namespace opf {
namespace {

// As in kernels/common/loop_edge.cuh.
struct EdgeCopy {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t bytes = 0, stride = 0;
};

struct EdgeWork {
  std::array<EdgeCopy, 96> copies;
  void* iteration = nullptr;
  const void* condition = nullptr;
  int64_t trips = 0, most_trips = attr::Loop::kMostTrips;
  cudaGraphConditionalHandle handle = 0;
  int64_t* fault = nullptr;
  int copy_count = 0;
  bool is_end = false, advances = false, has_handle = false, holds_loops = false;
};

}  // namespace

const KernelCall& LoopEdgeKernel() {
  static const KernelCall kCall{.name = "loop_edge",
                                .source = "#include \"common/loop_edge.cuh\"\n"};
  return kCall;
}

void CrossEdge(const Plan& plan, const LoopEdge& edge, std::span<void* const> addresses,
               const std::optional<LoopControl>& control,
               absl::FunctionRef<void(cudaLaunchConfig_t, void**)> start) {
  constexpr int kThreads = 512;
  constexpr int64_t kBytesOfBlock = 32 << 10;
  constexpr int64_t kMostBlocks = 1024;
  EdgeWork work{.iteration = addresses[edge.iteration],
                .condition = edge.condition ? addresses[*edge.condition] : nullptr,
                .trips = edge.trips,
                .handle = control.value_or(LoopControl()).handle,
                .fault = control.value_or(LoopControl()).fault,
                .is_end = edge.is_end(),
                .has_handle = control.has_value(),
                .holds_loops = control && control->holds_loops};
  for (std::span copies = edge.copies; !work.advances;) {
    const size_t count = std::min(copies.size(), work.copies.size());
    int64_t largest = 1;
    for (size_t i = 0; i < count; ++i) {
      const auto [from, to, stacks] = copies[i];
      const int64_t bytes = plan.buffers[from].bytes;
      work.copies[i] = {addresses[from], addresses[to], bytes, stacks ? bytes : 0};
      largest = std::max(largest, bytes);
    }
    copies = copies.subspan(count);
    const int64_t blocks = std::min(CeilDiv(largest, kBytesOfBlock), kMostBlocks);
    work.copy_count = static_cast<int>(count);
    work.advances = copies.empty() && blocks == 1;
    void* parameter = &work;
    start({.gridDim = dim3(blocks), .blockDim = dim3(kThreads)}, &parameter);
  }
}

}  // namespace opf
