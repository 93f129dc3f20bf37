#include "runtime/cuda/cuda.h"

#include "support/error.h"

namespace opf {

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

}  // namespace opf
