// Makes CUDA graphs. It adds opfuse's kernels node by node, since CUDA forbids every thread to wait
// for the device while a stream is captured. A library's calls can only be captured.
#pragma once

#include <functional>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "runtime/cuda/cuda.h"

namespace opf {

using GraphNodes = std::vector<cudaGraphNode_t>;

// What each function adds waits for `before` alone, and ends in the nodes that it returns.
class GraphBuilder {
 public:
  // `build` may be called again, if another thread ruins the capture.
  static Recording Build(cudaStream_t stream, bool captures,
                         const std::function<void(GraphBuilder&)>& build);

  GraphNodes AddKernel(const GraphNodes& before, const cudaLaunchConfig_t& config,
                       cudaKernel_t kernel, void** parameters);
  GraphNodes AddEventRecord(const GraphNodes& before, cudaEvent_t event);
  // These three only if it does not capture. Kernels set the handle to say whether the loop goes
  // on.
  GraphNodes AddChild(const GraphNodes& before, const Recording& child);
  cudaGraphConditionalHandle NewHandle();
  GraphNodes AddWhile(const GraphNodes& before, cudaGraphConditionalHandle handle,
                      const std::function<void(GraphBuilder&)>& build_body);
  // Only if it captures.
  GraphNodes AddCaptured(GraphNodes before, const std::function<void(cudaStream_t)>& enqueue);

 private:
  GraphBuilder(cudaStream_t stream, cudaGraph_t graph) : stream_(stream), graph_(graph) {}

  cudaStream_t stream_;
  cudaGraph_t graph_;  // Null while it captures.
};

// Keep this while waiting for a whole GPU.
std::unique_lock<std::shared_mutex> PauseCaptures();

GraphExecutable Instantiate(const Recording& recording);
bool TryToUpdate(const GraphExecutable& executable, const Recording& recording);
void LaunchGraph(const GraphExecutable& executable, cudaStream_t stream);

}  // namespace opf
