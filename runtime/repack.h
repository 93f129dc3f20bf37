// Moves tensors between layouts that are padded differently, many in one launch.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "ir/plan/plan.h"

namespace opf {

// The limits of one tensor.
inline constexpr int kMostPaddedAxes = 4;
inline constexpr int64_t kMostRepackedBytes = (int64_t{1} << 32) - 1024;

// The elements within `sizes` are copied, and the rest of the target becomes zero.
struct Repacking {
  const void* from;
  void* to;
  int element_bytes;
  Ints sizes, from_extents, to_extents;
};

void RepackOnHost(const Repacking& repacking);

const KernelCall& RepackKernel();
// The first launch also stores up to 96 `numbers`.
void EnqueueRepack(cudaKernel_t kernel, std::span<const Repacking> repackings,
                   std::span<const int64_t> numbers, void* numbers_to, cudaStream_t stream);

}  // namespace opf
