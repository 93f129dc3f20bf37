#include "gpu_allocator.h"

#include <algorithm>
#include <bit>

#include "common/context.h"

namespace opfuse::provider {
namespace {

// Two sizes for each doubling, so that changing shapes leave few idle blocks.
size_t SizeClassOf(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 2, 512);
  return (bytes + step - 1) / step * step;
}

}  // namespace

GpuAllocator::GpuAllocator(const OrtMemoryInfo* info, int ordinal)
    : OrtAllocator{.version = kApiVersion}, info_(info), ordinal_(ordinal) {
  Alloc = [](OrtAllocator* self, size_t bytes) {
    return self->AllocOnStream(self, bytes, nullptr);
  };
  AllocOnStream = [](OrtAllocator* self, size_t bytes, OrtSyncStream* stream) {
    return bytes == 0 ? nullptr
                      : static_cast<GpuAllocator*>(self)->Take({SizeClassOf(bytes), stream});
  };
  Reserve = [](OrtAllocator* self, size_t bytes) {
    return static_cast<GpuAllocator*>(self)->NewBlock(bytes);
  };
  Free = [](OrtAllocator* self, void* block) { static_cast<GpuAllocator*>(self)->GiveBack(block); };
  Info = [](const OrtAllocator* self) { return static_cast<const GpuAllocator*>(self)->info_; };
}

void* GpuAllocator::Take(Kind kind) {
  const std::scoped_lock lock(mutex_);
  void* block = nullptr;
  if (const auto idle = idle_.find(kind); idle == idle_.end() || idle->second.empty()) {
    block = NewBlock(kind.bytes);
  } else {
    block = idle->second.back();
    idle->second.pop_back();
  }
  lent_.emplace(block, kind);
  return block;
}

// ONNX Runtime's own allocators throw too, and it would take null for memory.
void* GpuAllocator::NewBlock(size_t bytes) {
  const plugin::CurrentGpu current(ordinal_);
  void* block = nullptr;
  if (cudaMalloc(&block, bytes) == cudaSuccess) return block;
  FreeIdleBlocks();
  plugin::CheckCuda(cudaMalloc(&block, bytes), "allocating GPU memory for a tensor");
  return block;
}

void GpuAllocator::GiveBack(void* block) {
  const std::scoped_lock lock(mutex_);
  if (const auto lent = lent_.extract(block)) {
    idle_[lent.mapped()].push_back(block);
  } else if (block != nullptr) {
    cudaFree(block);
  }
}

void GpuAllocator::FreeIdleBlocks() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [kind, blocks] : std::exchange(idle_, {}))
    std::ranges::for_each(blocks, cudaFree);
}

}  // namespace opfuse::provider
