#include "runtime/cuda/cuda.h"

#include "support/error.h"

namespace opf {
namespace {

// Never destroyed, since a caller's static engine may go after it.
std::shared_mutex& RecordingMutex() {
  static auto* const kMutex = new std::shared_mutex;
  return *kMutex;
}

}  // namespace

void Check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(doing, " failed: ", cudaGetErrorString(status));
}

void CheckAllocation(cudaError_t status, int64_t bytes, std::string_view purpose) {
  Check(status, absl::StrCat("allocating ", bytes, " bytes of GPU memory for ", purpose));
}

DeviceMemory Allocate(int64_t bytes, std::string_view purpose) {
  void* memory = nullptr;
  if (bytes > 0) CheckAllocation(cudaMalloc(&memory, bytes), bytes, purpose);
  return DeviceMemory(memory);
}

Stream MakeStream() {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event MakeEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

double ElapsedUs(const Event& start, const Event& end) {
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing");
  return milliseconds * 1e3;
}

void Copy(void* to, const void* from, int64_t bytes, cudaStream_t stream) {
  if (bytes > 0)
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying a tensor");
}

void FillWithNaN(void* memory, int64_t bytes, cudaStream_t stream) {
  if (bytes > 0) Check(cudaMemsetAsync(memory, 0xff, bytes, stream), "filling a buffer");
}

void Synchronize(cudaStream_t stream) {
  Check(cudaStreamSynchronize(stream), "running on the GPU");
}

Tensor Download(const void* from, const Type& type, cudaStream_t stream) {
  Tensor tensor(type.dtype, type.sizes());
  Copy(tensor.mutable_data(), from, tensor.bytes(), stream);
  Synchronize(stream);
  return tensor;
}

DeviceScope::DeviceScope(int ordinal) : current_(ordinal) {
  Check(cudaGetDevice(&previous_), "finding the current GPU");
  Check(cudaSetDevice(ordinal), "choosing the GPU");
  Check(cudaThreadExchangeStreamCaptureMode(&capture_mode_), "choosing the GPU");
}

DeviceScope::~DeviceScope() {
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  if (previous_ != current_) cudaSetDevice(previous_);
}

GraphNodes RecordAfter(GraphNodes before, cudaStream_t stream,
                       const std::function<void()>& enqueue) {
  Check(cudaStreamUpdateCaptureDependencies(stream, before.data(), nullptr, before.size(),
                                            cudaStreamSetCaptureDependencies),
        "recording a CUDA graph");
  enqueue();
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* ends = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  Check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &ends, &edges, &count),
        "recording a CUDA graph");
  return {ends, ends + count};
}

std::unique_lock<std::shared_mutex> PauseRecording() { return std::unique_lock(RecordingMutex()); }

Recording RecordGraph(cudaStream_t stream, const std::function<void()>& enqueue) {
  const std::shared_lock lock(RecordingMutex());
  cudaGraph_t graph = nullptr;
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "recording a CUDA graph");
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);
    const Recording abandoned(graph);
    throw;
  }
  Check(cudaStreamEndCapture(stream, &graph), "recording a CUDA graph");
  return Recording(graph);
}

GraphExecutable Instantiate(const Recording& recording) {
  cudaGraphExec_t executable = nullptr;
  Check(cudaGraphInstantiate(&executable, recording.get()), "instantiating a CUDA graph");
  return GraphExecutable(executable);
}

void CudaGraph::Record(cudaStream_t stream, const std::function<void()>& enqueue) {
  executable_ = Instantiate(RecordGraph(stream, enqueue));
}

void CudaGraph::Launch(cudaStream_t stream) const {
  Check(cudaGraphLaunch(executable_.get(), stream), "launching a CUDA graph");
}

}  // namespace opf
