// The indexing kernels are written as phases of a whole block, with a barrier after each.
#pragma once

#include "common/math.cuh"

// Calls `work` for each number in [0, count), in any order. All threads of the block call this.
template <class Work>
inline void InParallel(int count, Work work);

#ifdef __CUDA_ARCH__
template <class Work>
inline void InParallel(int count, Work work) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) work(i);
  __syncthreads();
}
#endif

// For a grid with a thread for each number in [0, count).
template <int kThreads, class Index, class Work>
inline void InGrid(Index count, Work work) {
  InParallel(kThreads, [&](int thread) {
    const Index i = Index(blockIdx.x) * kThreads + thread;
    if (i < count) work(i);
  });
}

// The first number in [begin, end) for which `is_before` fails, or else `end`.
template <class Index, class IsBefore>
inline Index PartitionPoint(Index begin, Index end, IsBefore is_before) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (is_before(middle)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

template <class T>
inline auto Read(const T* from) {
  return Load<1>(from)[0];
}

// The negative values of the fault flag, as in ir/plan/plan.h.
inline constexpr i64 kHugeBoxFault = -2;
inline constexpr i64 kOtherCountFault = -3;
