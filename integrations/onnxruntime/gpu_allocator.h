// The GPU memory of a session's tensors. It starts CUDA only when it first allocates.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "guarded.h"

namespace opfuse::provider {

// Beside the CUDA provider it serves that one's kernels too, which free memory while they still
// run. So a freed block goes only to the stream that had it.
class GpuAllocator : public OrtAllocator {
 public:
  GpuAllocator(const OrtMemoryInfo* info, int ordinal);
  GpuAllocator(const GpuAllocator&) = delete;
  GpuAllocator& operator=(const GpuAllocator&) = delete;
  ~GpuAllocator() { FreeIdleBlocks(); }

 private:
  // Blocks of one kind may stand in for each other.
  struct Kind {
    size_t bytes;
    const OrtSyncStream* stream;
    auto operator<=>(const Kind&) const = default;
  };

  void* Take(Kind kind);
  void* NewBlock(size_t bytes);
  void GiveBack(void* block);
  void FreeIdleBlocks();

  const OrtMemoryInfo* info_;
  int ordinal_;
  std::recursive_mutex mutex_;
  std::map<void*, Kind> lent_;  // Without those of initializers, which are never reused.
  std::map<Kind, std::vector<void*>> idle_;
};

}  // namespace opfuse::provider
