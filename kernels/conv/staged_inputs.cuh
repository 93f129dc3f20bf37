// An epilogue reads its small inputs, such as a bias, from shared memory. In L1 the image would
// displace them.
#pragma once

#include "common/storage.cuh"

#ifdef __CUDA_ARCH__
#include "matmul/tiles.cuh"
#endif

// All threads of the block call this. The copy is there after AwaitStagedInputs and a barrier.
template <int kBytes, int kThreads>
inline void StageInput(const void* input, u8* shared) {
#pragma unroll
  for (int first = 0; first < kBytes; first += 4 * kThreads) {
    const int at = first + 4 * threadIdx.x;
    if (at >= kBytes) break;
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(shared + at)),
                 "l"(static_cast<const u8*>(input) + at)
                 : "memory");
#else
    memcpy(shared + at, static_cast<const u8*>(input) + at, 4);
#endif
  }
}

inline void AwaitStagedInputs() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
