#include "runtime/cuda/graph_builder.h"

#include <algorithm>
#include <span>

#include "runtime/cuda/library_capture.h"

namespace opf {
namespace {

constexpr std::string_view kBuilding = "building a CUDA graph";

bool IsKernel(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  Check(cudaGraphNodeGetType(node, &type), kBuilding);
  return type == cudaGraphNodeTypeKernel;
}

}  // namespace

Recording GraphBuilder::Build(const std::function<void(GraphBuilder&)>& build) {
  cudaGraph_t graph = nullptr;
  Check(cudaGraphCreate(&graph, 0), kBuilding);
  Recording recording(graph);
  GraphBuilder builder(graph);
  build(builder);
  return recording;
}

GraphNodes GraphBuilder::AddKernel(const GraphNodes& before, const cudaLaunchConfig_t& config,
                                   cudaKernel_t kernel, void** parameters) {
  constexpr auto kPdl = cudaLaunchAttributeProgrammaticStreamSerialization;
  const cudaKernelNodeParams launch{
      .func = kernel,
      .gridDim = config.gridDim,
      .blockDim = config.blockDim,
      .sharedMemBytes = static_cast<unsigned>(config.dynamicSmemBytes),
      .kernelParams = parameters};
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &launch), kBuilding);
  const std::span attributes(config.attrs, config.numAttrs);
  for (const cudaLaunchAttribute& attribute : attributes) {
    if (attribute.id != kPdl)
      Check(cudaGraphKernelNodeSetAttribute(node, attribute.id, &attribute.val), kBuilding);
  }
  const bool uses_pdl = std::ranges::count(attributes, kPdl, &cudaLaunchAttribute::id) > 0;
  for (cudaGraphNode_t earlier : before) {
    cudaGraphEdgeData edge{};
    if (uses_pdl && IsKernel(earlier)) {
      edge.from_port = cudaGraphKernelNodePortProgrammatic;
      edge.type = cudaGraphDependencyTypeProgrammatic;
    }
    Check(cudaGraphAddDependencies(graph_, &earlier, &node, &edge, 1), kBuilding);
  }
  return {node};
}

GraphNodes GraphBuilder::AddEventRecord(const GraphNodes& before, cudaEvent_t event) {
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddEventRecordNode(&node, graph_, before.data(), before.size(), event), kBuilding);
  return {node};
}

GraphNodes GraphBuilder::AddChild(const GraphNodes& before, const Recording& child) {
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddChildGraphNode(&node, graph_, before.data(), before.size(), child.get()),
        kBuilding);
  return {node};
}

cudaGraphConditionalHandle GraphBuilder::NewHandle() {
  cudaGraphConditionalHandle handle = 0;
  Check(cudaGraphConditionalHandleCreate(&handle, graph_), kBuilding);
  return handle;
}

GraphNodes GraphBuilder::AddWhile(const GraphNodes& before, cudaGraphConditionalHandle handle,
                                  const std::function<void(GraphBuilder&)>& build_body) {
  cudaGraphNodeParams parameters{.type = cudaGraphNodeTypeConditional};
  parameters.conditional = {.handle = handle, .type = cudaGraphCondTypeWhile, .size = 1};
  cudaGraphNode_t node = nullptr;
  Check(cudaGraphAddNode(&node, graph_, before.data(), nullptr, before.size(), &parameters),
        kBuilding);
  GraphBuilder body(parameters.conditional.phGraph_out[0]);
  build_body(body);
  return {node};
}

GraphNodes GraphBuilder::AddCaptured(const GraphNodes& before,
                                     const std::function<void(cudaStream_t)>& enqueue) {
  return CaptureInto(graph_, before, enqueue);
}

GraphExecutable Instantiate(const Recording& recording) {
  cudaGraphExec_t executable = nullptr;
  Check(cudaGraphInstantiate(&executable, recording.get()), "instantiating a CUDA graph");
  return GraphExecutable(executable);
}

bool TryToUpdate(const GraphExecutable& executable, const Recording& recording) {
  cudaGraphExecUpdateResultInfo outcome{};
  if (cudaGraphExecUpdate(executable.get(), recording.get(), &outcome) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

void LaunchGraph(const GraphExecutable& executable, cudaStream_t stream) {
  Check(cudaGraphLaunch(executable.get(), stream), "launching a CUDA graph");
}

}  // namespace opf
