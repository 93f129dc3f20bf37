#include "runtime/cuda/library_capture.h"

#include <cuda.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "runtime/cuda/driver.h"

#define OPFUSE_DRIVER(name, ...)                                                            \
  [&] {                                                                                     \
    static auto* const kFunction = FindInDriver<decltype(name)>(#name);                     \
    const CUresult result = kFunction(__VA_ARGS__);                                         \
    if (result != CUDA_SUCCESS) throw DeviceError(#name " fails with error ", int{result}); \
  }()

namespace opf {
namespace {

constexpr std::string_view kCapturingLibrary = "adding a library's call to a CUDA graph";

CUgreenCtx MakeGreenContext(int ordinal) {
  CUdevice device = 0;
  CUdevResource all{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  OPFUSE_DRIVER(cuDeviceGet, &device, ordinal);
  OPFUSE_DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
  OPFUSE_DRIVER(cuDevResourceGenerateDesc, &description, &all, 1);
  OPFUSE_DRIVER(cuGreenCtxCreate, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  return context;
}

// Lends a stream on all SMs of the current GPU. Contexts and streams stay for good, since a library
// remembers the stream of its last call.
class GreenStream {
 public:
  GreenStream() {
    static auto* const kDevices = new std::map<int, Pool>;
    int ordinal = 0;
    Check(cudaGetDevice(&ordinal), kCapturingLibrary);
    const std::scoped_lock lock(Mutex());
    pool_ = &(*kDevices)[ordinal];
    if (pool_->context == nullptr) pool_->context = MakeGreenContext(ordinal);
    if (pool_->idle.empty()) {
      OPFUSE_DRIVER(cuGreenCtxStreamCreate, &stream_, pool_->context, CU_STREAM_NON_BLOCKING, 0);
    } else {
      stream_ = pool_->idle.back();
      pool_->idle.pop_back();
    }
  }
  GreenStream(const GreenStream&) = delete;
  GreenStream& operator=(const GreenStream&) = delete;
  ~GreenStream() {
    const std::scoped_lock lock(Mutex());
    pool_->idle.push_back(stream_);
  }

  cudaStream_t get() const { return stream_; }

 private:
  struct Pool {
    CUgreenCtx context = nullptr;
    std::vector<cudaStream_t> idle;
  };

  static std::mutex& Mutex() {
    static auto* const kMutex = new std::mutex;
    return *kMutex;
  }

  Pool* pool_ = nullptr;
  cudaStream_t stream_ = nullptr;
};

cudaGraphNode_t CopyKernel(cudaGraphNode_t node, cudaGraph_t graph) {
  CUDA_KERNEL_NODE_PARAMS launch{};
  OPFUSE_DRIVER(cuGraphKernelNodeGetParams, node, &launch);
  if (launch.kern != nullptr) launch.func = nullptr;
  launch.ctx = nullptr;
  cudaGraphNode_t copy = nullptr;
  OPFUSE_DRIVER(cuGraphAddKernelNode, &copy, graph, nullptr, 0, &launch);
  for (const auto id : {cudaLaunchAttributeCooperative, cudaLaunchAttributeClusterDimension,
                        cudaLaunchAttributeClusterSchedulingPolicyPreference,
                        cudaLaunchAttributePreferredClusterDimension}) {
    // Each begins with an int that is 0 unless it is set. A GPU without clusters need not know it.
    cudaLaunchAttributeValue value{.pad = {}};
    if (cudaGraphKernelNodeGetAttribute(node, id, &value) != cudaSuccess) {
      cudaGetLastError();
    } else if (value.cooperative != 0) {
      Check(cudaGraphKernelNodeSetAttribute(copy, id, &value), kCapturingLibrary);
    }
  }
  return copy;
}

// In the current context, with no edges. A node that belongs to no context is its own copy.
cudaGraphNode_t CopyNode(cudaGraphNode_t node, cudaGraph_t graph) {
  cudaGraphNodeType type{};
  Check(cudaGraphNodeGetType(node, &type), kCapturingLibrary);
  cudaGraphNode_t copy = node;
  if (type == cudaGraphNodeTypeKernel) {
    copy = CopyKernel(node, graph);
  } else if (type == cudaGraphNodeTypeMemset) {
    cudaMemsetParams fill{};
    Check(cudaGraphMemsetNodeGetParams(node, &fill), kCapturingLibrary);
    Check(cudaGraphAddMemsetNode(&copy, graph, nullptr, 0, &fill), kCapturingLibrary);
  } else if (type == cudaGraphNodeTypeMemcpy) {
    cudaMemcpy3DParms transfer{};
    Check(cudaGraphMemcpyNodeGetParams(node, &transfer), kCapturingLibrary);
    Check(cudaGraphAddMemcpyNode(&copy, graph, nullptr, 0, &transfer), kCapturingLibrary);
  }
  return copy;
}

// Copies `node`, and all that it waits for but `copies` lacks.
cudaGraphNode_t CopyWithEdges(cudaGraphNode_t node, cudaGraph_t graph,
                              std::map<cudaGraphNode_t, cudaGraphNode_t>& copies) {
  if (const auto found = copies.find(node); found != copies.end()) return found->second;
  size_t count = 0;
  Check(cudaGraphNodeGetDependencies(node, nullptr, nullptr, &count), kCapturingLibrary);
  GraphNodes earlier(count);
  std::vector<cudaGraphEdgeData> edges(count);
  if (count > 0) {
    Check(cudaGraphNodeGetDependencies(node, earlier.data(), edges.data(), &count),
          kCapturingLibrary);
  }
  GraphNodes from = earlier;
  for (cudaGraphNode_t& each : from) each = CopyWithEdges(each, graph, copies);
  cudaGraphNode_t copy = copies[node] = CopyNode(node, graph);
  for (size_t i = 0; i < count; ++i) {
    if (copy != node || from[i] != earlier[i])
      Check(cudaGraphAddDependencies(graph, &from[i], &copy, &edges[i], 1), kCapturingLibrary);
  }
  return copy;
}

GraphNodes CaptureInGreenContext(cudaGraph_t graph, const GraphNodes& before,
                                 const std::function<void(cudaStream_t)>& enqueue) {
  const GreenStream stream;
  Check(cudaStreamBeginCaptureToGraph(stream.get(), graph, before.data(), nullptr, before.size(),
                                      cudaStreamCaptureModeRelaxed),
        kCapturingLibrary);
  absl::Cleanup abandon = [&] {
    cudaStreamEndCapture(stream.get(), &graph);
    cudaGetLastError();
  };
  enqueue(stream.get());
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* last = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  Check(cudaStreamGetCaptureInfo(stream.get(), &status, nullptr, nullptr, &last, &edges, &count),
        kCapturingLibrary);
  GraphNodes ends(last, last + count);
  std::move(abandon).Cancel();
  Check(cudaStreamEndCapture(stream.get(), &graph), kCapturingLibrary);
  return ends;
}

}  // namespace

GraphNodes CaptureInto(cudaGraph_t graph, const GraphNodes& before,
                       const std::function<void(cudaStream_t)>& enqueue) {
  GraphNodes ends = CaptureInGreenContext(graph, before, enqueue);
  std::map<cudaGraphNode_t, cudaGraphNode_t> copies;
  for (cudaGraphNode_t node : before) copies[node] = node;
  for (cudaGraphNode_t& node : ends) node = CopyWithEdges(node, graph, copies);
  for (const auto [captured, copy] : copies) {
    if (captured != copy) Check(cudaGraphDestroyNode(captured), kCapturingLibrary);
  }
  return ends;
}

}  // namespace opf

#undef OPFUSE_DRIVER
