// Memory of a context on its backend, and copies between padded layouts there.
#pragma once

#include <span>

#include "engine/backend.h"
#include "engine/inputs/inputs.h"
#include "runtime/repack.h"

namespace opf {

class PortMemory {
 public:
  explicit PortMemory(const Backend& backend) : gpu_(backend.gpu()) {}

  bool is_on_device() const { return gpu_ != nullptr; }
  // See RunMemory::Reserve.
  void* Reserve(GrowingMemory& memory, int64_t bytes, cudaStream_t stream) const;
  // Throws for a view of GPU memory if the device is the CPU.
  void ExpectReachable(const TensorView& view) const;
  // From this kind of memory, to either kind.
  void Copy(void* to, const void* from, int64_t bytes, cudaStream_t stream) const;
  // Within this kind of memory. It also stores `numbers` at `numbers_to`.
  void Repack(std::span<const Repacking> repackings, cudaStream_t stream,
              std::span<const int64_t> numbers = {}, void* numbers_to = nullptr);

 private:
  Gpu* gpu_;
  cudaKernel_t kernel_ = nullptr;
};

}  // namespace opf
