// Owning wrappers around the CUDA runtime. Every failure is a DeviceError.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <vector>

#include "ir/tensor/tensor.h"

namespace opf {

void Check(cudaError_t status, std::string_view doing);

template <auto kDestroy>
struct Destroyer {
  template <class Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};

using DeviceMemory = std::unique_ptr<void, Destroyer<cudaFree>>;
using Stream = std::unique_ptr<CUstream_st, Destroyer<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Destroyer<cudaEventDestroy>>;
using Recording = std::unique_ptr<CUgraph_st, Destroyer<cudaGraphDestroy>>;
using GraphNodes = std::vector<cudaGraphNode_t>;
using GraphExecutable = std::unique_ptr<CUgraphExec_st, Destroyer<cudaGraphExecDestroy>>;

// `purpose` completes "... bytes for".
void CheckAllocation(cudaError_t status, int64_t bytes, std::string_view purpose);
// Null for zero bytes.
DeviceMemory Allocate(int64_t bytes, std::string_view purpose);
Stream MakeStream();
Event MakeEvent(unsigned flags = cudaEventDefault);
double ElapsedUs(const Event& start, const Event& end);

// Between any two kinds of memory, in the order of `stream`.
void Copy(void* to, const void* from, int64_t bytes, cudaStream_t stream);
// All bits set is NaN in every float type.
void FillWithNaN(void* memory, int64_t bytes, cudaStream_t stream);
void Synchronize(cudaStream_t stream);
Tensor Download(const void* from, const Type& type, cudaStream_t stream);

// Makes a GPU the thread's current one, and restores the caller's afterwards. Meanwhile the thread
// may allocate, and wait for streams of its own, even if the caller is capturing a CUDA graph.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = 0;
  int current_;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace opf
