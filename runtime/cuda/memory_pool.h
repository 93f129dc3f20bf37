// Where the weights and the memory of runs come from: CUDA's pool, or an allocator of the caller's.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "runtime/cuda/cuda.h"

namespace opf {

struct DeviceAllocator {
  // For use in the order of `stream`. Null if there is no room.
  std::function<void*(int64_t bytes, cudaStream_t stream)> allocate;
  std::function<void(void* memory)> free;
};

// Neither allocating nor freeing waits for the GPU, so an owner must keep a block until the work
// that uses it is done.
class MemoryPool {
 public:
  // With null, it is CUDA's.
  explicit MemoryPool(std::shared_ptr<const DeviceAllocator> allocator);

  // For use in the order of `stream`. Any thread may free it, also after the pool has gone.
  std::shared_ptr<void> Allocate(int64_t bytes, std::string_view purpose,
                                 cudaStream_t stream) const;
  // Lets the GPU have the blocks that were freed.
  void ReleaseFreed() const { Synchronize(freeing_.get()); }

 private:
  std::shared_ptr<const DeviceAllocator> allocator_;
  // It has no other work, and unlike a context's stream it never records a graph.
  std::shared_ptr<CUstream_st> freeing_;
};

}  // namespace opf
