// The GPU memory that the runs of one context use in turn. It grows and is freed without waiting
// for the runs in flight.
#pragma once

#include <deque>
#include <limits>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "runtime/cuda/memory_pool.h"

namespace opf {

// An arena or a staging buffer, as large as any run has needed it.
struct GrowingMemory {
  std::shared_ptr<void> block;
  int64_t bytes = 0;
  int64_t most_bytes = std::numeric_limits<int64_t>::max();

  void Release() { *this = {.most_bytes = most_bytes}; }
};

// What the caller decides about GPU memory.
struct MemoryPolicy {
  std::shared_ptr<const DeviceAllocator> allocator;  // May be null.
  // Of a context's arena, and of cuDNN's workspace.
  int64_t most_workspace_bytes = std::numeric_limits<int64_t>::max();
};

// A little more than `bytes`, so that sizes that creep up seldom move the memory.
int64_t GrownSize(int64_t bytes);

// Each `stream` below is that of a run, so its work lies behind that of all earlier runs.
class RunMemory {
 public:
  // It allocates on `own_stream`, which runs never wait for.
  RunMemory(cudaStream_t own_stream, std::shared_ptr<const DeviceAllocator> allocator);

  // For use in the order of that stream. See MemoryPool.
  std::shared_ptr<void> Allocate(int64_t bytes, std::string_view purpose) const {
    return pool_.Allocate(bytes, purpose, own_stream_);
  }

  // The address of at least `bytes`. Growing loses the contents. If the stream is captured, the
  // caller's graph keeps the block.
  void* Reserve(GrowingMemory& memory, int64_t bytes, cudaStream_t stream,
                absl::FunctionRef<std::string()> purpose);

  // Keeps `used` until the work that is now on `stream` is done.
  void Retire(std::shared_ptr<const void> used, cudaStream_t stream);
  void FreeFinished();
  void ReleaseFreed() const { pool_.ReleaseFreed(); }

  // Each run and each replay of a caller's graph records it when it ends.
  cudaEvent_t last_run() const { return last_run_.get(); }
  void WaitForRuns() const;

 private:
  struct Retired {
    Event finished;
    std::shared_ptr<const void> used;
  };

  void Grow(GrowingMemory& memory, int64_t bytes, cudaStream_t stream, const std::string& purpose);

  cudaStream_t own_stream_;
  MemoryPool pool_;
  Event last_run_;
  std::deque<Retired> retired_;
};

}  // namespace opf
