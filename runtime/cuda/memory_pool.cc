#include "runtime/cuda/memory_pool.h"

#include <bit>

#include "support/error.h"

namespace opf {

MemoryPool::MemoryPool(std::shared_ptr<const DeviceAllocator> allocator)
    : allocator_(std::move(allocator)), freeing_(MakeStream().release(), [](cudaStream_t stream) {
        // CUDA's pool gives free memory back when a stream is waited for.
        cudaStreamSynchronize(stream);
        cudaStreamDestroy(stream);
      }) {}

std::shared_ptr<void> MemoryPool::Allocate(int64_t bytes, std::string_view purpose,
                                           cudaStream_t stream) const {
  constexpr intptr_t kAlignment = 256;
  if (bytes == 0) return nullptr;
  if (!allocator_) {
    void* memory = nullptr;
    CheckAllocation(cudaMallocAsync(&memory, bytes, stream), bytes, purpose);
    return {memory, [freeing = freeing_](void* block) { cudaFreeAsync(block, freeing.get()); }};
  }
  void* memory = allocator_->allocate(bytes, stream);
  if (memory == nullptr)
    throw DeviceError("the caller's allocator has no room for ", bytes, " bytes for ", purpose);
  std::shared_ptr<void> block(memory, allocator_->free);
  if (std::bit_cast<intptr_t>(memory) % kAlignment != 0)
    throw InvalidInput("the caller's allocator must align memory to ", kAlignment, " bytes");
  return block;
}

}  // namespace opf
