#include "runtime/cuda/graph_builder.h"

#include <algorithm>
#include <span>

#include "support/error.h"

namespace opf {
namespace {

constexpr std::string_view kBuilding = "building a CUDA graph";

// Never destroyed, since a caller's static engine may go after it.
std::shared_mutex& CaptureMutex() {
  static auto* const kMutex = new std::shared_mutex;
  return *kMutex;
}

// Null if the capture was ruined and may be repeated.
Recording Capture(cudaStream_t stream, const std::function<void()>& enqueue, bool may_repeat) {
  const std::shared_lock lock(CaptureMutex());
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), kBuilding);
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &graph);
  Recording recording(graph);
  cudaGetLastError();
  if (status == cudaErrorStreamCaptureInvalidated && may_repeat) return nullptr;
  if (failure) std::rethrow_exception(failure);
  Check(status, kBuilding);
  return recording;
}

bool IsKernel(cudaGraphNode_t node) {
  cudaGraphNodeType type{};
  Check(cudaGraphNodeGetType(node, &type), kBuilding);
  return type == cudaGraphNodeTypeKernel;
}

}  // namespace

Recording GraphBuilder::Build(cudaStream_t stream, bool captures,
                              const std::function<void(GraphBuilder&)>& build) {
  constexpr int kMostCaptures = 1000;
  cudaGraph_t graph = nullptr;
  if (!captures) Check(cudaGraphCreate(&graph, 0), kBuilding);
  Recording recording(graph);
  GraphBuilder builder(stream, graph);
  if (!captures) build(builder);
  for (int attempt = 1; !recording; ++attempt)
    recording = Capture(stream, [&] { build(builder); }, attempt < kMostCaptures);
  return recording;
}

GraphNodes GraphBuilder::AddKernel(const GraphNodes& before, const cudaLaunchConfig_t& config,
                                   cudaKernel_t kernel, void** parameters) {
  constexpr auto kPdl = cudaLaunchAttributeProgrammaticStreamSerialization;
  if (graph_ == nullptr) {
    return AddCaptured(before, [&](cudaStream_t stream) {
      cudaLaunchConfig_t on_stream = config;
      on_stream.stream = stream;
      Check(cudaLaunchKernelExC(&on_stream, kernel, parameters), kBuilding);
    });
  }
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
  if (graph_ == nullptr) {
    return AddCaptured(before, [&](cudaStream_t stream) {
      Check(cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal), kBuilding);
    });
  }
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
  GraphBuilder body(stream_, parameters.conditional.phGraph_out[0]);
  build_body(body);
  return {node};
}

GraphNodes GraphBuilder::AddCaptured(GraphNodes before,
                                     const std::function<void(cudaStream_t)>& enqueue) {
  Check(cudaStreamUpdateCaptureDependencies(stream_, before.data(), nullptr, before.size(),
                                            cudaStreamSetCaptureDependencies),
        kBuilding);
  enqueue(stream_);
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* ends = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  Check(cudaStreamGetCaptureInfo(stream_, &status, nullptr, nullptr, &ends, &edges, &count),
        kBuilding);
  if (status != cudaStreamCaptureStatusActive) Check(cudaErrorStreamCaptureInvalidated, kBuilding);
  return {ends, ends + count};
}

std::unique_lock<std::shared_mutex> PauseCaptures() { return std::unique_lock(CaptureMutex()); }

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
