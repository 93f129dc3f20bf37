#include "engine/buckets/port_memory.h"

#include <algorithm>

#include "support/error.h"

namespace opf {

void* PortMemory::Reserve(GrowingMemory& memory, int64_t bytes, cudaStream_t stream) const {
  // An empty tensor has an address too.
  bytes = std::max<int64_t>(bytes, 1);
  if (gpu_ != nullptr)
    return gpu_->memory().Reserve(memory, bytes, stream,
                                  [] { return "padded inputs and outputs"; });
  if (bytes > memory.bytes) {
    const auto tensor = std::make_shared<Tensor>(DType::kU8, Ints{GrownSize(bytes)});
    memory = {{tensor, tensor->mutable_data()}, tensor->bytes()};
  }
  return memory.block.get();
}

void PortMemory::ExpectReachable(const TensorView& view) const {
  if (view.on_device && gpu_ == nullptr)
    throw InvalidInput(Quoted(view.name), " is in GPU memory, and the device is the CPU");
}

void PortMemory::Copy(void* to, const void* from, int64_t bytes, cudaStream_t stream) const {
  if (gpu_ != nullptr) return opf::Copy(to, from, bytes, stream);
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void PortMemory::Repack(std::span<const Repacking> repackings, cudaStream_t stream,
                        std::span<const int64_t> numbers, void* numbers_to) {
  if (gpu_ == nullptr) {
    std::ranges::for_each(repackings, RepackOnHost);
    std::ranges::copy(numbers, static_cast<int64_t*>(numbers_to));
    return;
  }
  if (repackings.empty() && numbers.empty()) return;
  if (kernel_ == nullptr) {
    const ForkUnsafeScope scope;
    const auto lock = gpu_->LockForLoading();
    kernel_ = gpu_->kernels().Find(RepackKernel());
  }
  EnqueueRepack(kernel_, repackings, numbers, numbers_to, stream);
}

}  // namespace opf
