// Makes CUDA graphs, node by node.
#pragma once

#include <functional>

#include "runtime/cuda/cuda.h"

namespace opf {

// What each function adds waits for `before` alone, and ends in the nodes that it returns.
class GraphBuilder {
 public:
  static Recording Build(const std::function<void(GraphBuilder&)>& build);

  GraphNodes AddKernel(const GraphNodes& before, const cudaLaunchConfig_t& config,
                       cudaKernel_t kernel, void** parameters);
  GraphNodes AddEventRecord(const GraphNodes& before, cudaEvent_t event);
  GraphNodes AddChild(const GraphNodes& before, const Recording& child);
  // Kernels set the handle to say whether the loop goes on.
  cudaGraphConditionalHandle NewHandle();
  GraphNodes AddWhile(const GraphNodes& before, cudaGraphConditionalHandle handle,
                      const std::function<void(GraphBuilder&)>& build_body);
  GraphNodes AddCaptured(const GraphNodes& before,
                         const std::function<void(cudaStream_t)>& enqueue);

 private:
  explicit GraphBuilder(cudaGraph_t graph) : graph_(graph) {}

  cudaGraph_t graph_;
};

GraphExecutable Instantiate(const Recording& recording);
bool TryToUpdate(const GraphExecutable& executable, const Recording& recording);
void LaunchGraph(const GraphExecutable& executable, cudaStream_t stream);

}  // namespace opf
