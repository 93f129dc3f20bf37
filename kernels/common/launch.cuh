// From sm_90 on, a kernel starts while the one before it still runs. Until it has called
// AwaitEarlierKernels, it may read weights and a bucket's sizes, and touch no other global memory.
#pragma once

#include "common/storage.cuh"

#ifdef __CUDA_ARCH__
inline u8* DynamicShared() {
  extern __shared__ __align__(1024) u8 shared[];
  return shared;
}
#endif

// A kernel that runs backward begins with what the one before it has left in L2.
inline u32 BlockNumber(bool is_backward) {
  return is_backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// The next kernel's weights. Ranges that are not used come last, and have no bytes.
struct Ahead {
  static constexpr int kRanges = 4;
  const u8* data[kRanges];
  u32 bytes[kRanges];
};

// Brings them into L2. A block takes no more than it can ask for in about a microsecond.
inline void FetchAhead(const Ahead& ahead) {
#if __CUDA_ARCH__ >= 900
  constexpr u32 kChunk = 8 << 10;
  constexpr u32 kMostChunks = 12;
  if (ahead.bytes[0] == 0 || threadIdx.x != 0) return;
#pragma unroll
  for (int range = 0; range < Ahead::kRanges; ++range) {
    const u32 bytes = min(ahead.bytes[range], gridDim.x * kMostChunks * kChunk);
#pragma unroll 1
    for (u32 at = blockIdx.x * kChunk; at < bytes; at += gridDim.x * kChunk) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(ahead.data[range] + at),
                   "r"(min(kChunk, bytes - at)));
    }
  }
#endif
}

// It also lets the next kernel start, so that at most two are on the GPU at once.
inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
