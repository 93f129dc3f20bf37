// An engine or a context of one, with a stream of its own, so that its runs overlap with others'.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "opfuse/opfuse.hpp"

namespace opfuse::plugin {

// Throws an Error that says what failed.
void CheckCuda(cudaError_t status, const char* doing);

// Set if the engine came from a plan file that did not serve as it was.
std::optional<std::string> RebuildWarning(const Engine& engine);

// Makes a GPU the thread's current one, and restores the caller's afterwards.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  int callers_ = 0;
  int own_;
};

class Context {
 public:
  explicit Context(Engine engine);

  const Engine& engine() const { return engine_; }
  // Its work follows that of the default stream, where a caller may be writing the inputs.
  cudaStream_t stream() const { return stream_.get(); }

  // The outputs are in host memory.
  Tensors Run(const std::vector<Tensor>& inputs) const {
    return engine_.Run(inputs, stream_.get()).value();
  }

 private:
  // It outlives the engine, which waits for it. Null on the CPU.
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  Engine engine_;
};

}  // namespace opfuse::plugin
