// How the threads of a row kernel are arranged, and how those of one row combine their values.
#pragma once

#include "common/storage.cuh"

// A block holds kRows rows with kLanes threads each, and a cluster of kBlocks blocks shares one
// row. With kStrided, neighbouring threads take neighbouring rows instead of neighbouring columns.
template <int kLanes, int kRows, int kBlocks, bool kStrided>
struct RowLayout {
  static_assert(kBlocks == 1 || (kRows == 1 && !kStrided && kLanes % 32 == 0));
  static_assert(kStrided || kLanes % 32 == 0 || 32 % kLanes == 0, "rows must not straddle warps");

  template <class Index>
  static Index Row(u32 block = blockIdx.x) {
    const int in_block = kStrided ? threadIdx.x % kRows : threadIdx.x / kLanes;
    return static_cast<Index>(block / kBlocks) * kRows + in_block;
  }

  static int Lane() {
    return kStrided ? threadIdx.x / kRows : blockIdx.x % kBlocks * kLanes + threadIdx.x % kLanes;
  }

  // Every thread calls this first.
  static void Start();

  // Gives every thread of the row the same total. Each call in a kernel has its own kSite, counted
  // from 0, and so its own shared memory: one barrier is then enough.
  template <int kSite, class T, class Combine>
  static T Reduce(T value, Combine combine);

  // The same for several values at once, which take the sites from kSite on. A row must lie along
  // the threads of one block.
  template <int kSite, class T, int kCount, class Combine>
  static Vector<T, kCount> ReduceEach(Vector<T, kCount> values, Combine combine);
};

#ifdef __CUDA_ARCH__

template <int kWidth, class T, int kCount, class Combine>
inline void ReduceEachInWarp(T (&values)[kCount], Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWidth; distance *= 2) {
#pragma unroll
    for (T& value : values) {
      if constexpr (sizeof(T) < 4) {
        value = combine(value, static_cast<T>(__shfl_xor_sync(~0U, int{value}, distance)));
      } else {
        value = combine(value, __shfl_xor_sync(~0U, value, distance));
      }
    }
  }
}

template <int kWidth, class T, class Combine>
inline T ReduceInWarp(T value, Combine combine) {
  T values[] = {value};
  ReduceEachInWarp<kWidth>(values, combine);
  return values[0];
}

template <int kCount, int kStride, class T, class Combine>
inline T ReduceArray(const T* values, Combine combine) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    constexpr int kHalf = kCount / 2;
    return combine(ReduceArray<kHalf, kStride>(values, combine),
                   ReduceArray<kCount - kHalf, kStride>(values + kHalf * kStride, combine));
  }
}

template <class T>
inline T* InBlockOfCluster(T* shared, unsigned block) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
  return shared;
}

template <int kLanes, int kRows, int kBlocks, bool kStrided>
inline void RowLayout<kLanes, kRows, kBlocks, kStrided>::Start() {
  // Another block's shared memory exists only once that block runs. The first Reduce waits for it.
  if constexpr (kBlocks > 1) asm volatile("barrier.cluster.arrive.relaxed;");
}

template <int kLanes, int kRows, int kBlocks, bool kStrided>
template <int kSite, class T, class Combine>
inline T RowLayout<kLanes, kRows, kBlocks, kStrided>::Reduce(T value, Combine combine) {
  if constexpr (kStrided && kLanes > 1) {
    __shared__ T partial[kLanes * kRows];
    partial[threadIdx.x] = value;
    __syncthreads();
    return ReduceArray<kLanes, kRows>(partial + threadIdx.x % kRows, combine);
  } else if constexpr (kLanes * kBlocks <= 32) {
    return ReduceInWarp<kLanes>(value, combine);
  } else {
    constexpr int kWarps = kLanes / 32;
    __shared__ alignas(16) T partial[kRows * kBlocks * kWarps];
    value = ReduceInWarp<32>(value, combine);
    const unsigned warp = threadIdx.x / 32;
    const unsigned lane = threadIdx.x % 32;
    if constexpr (kBlocks == 1) {
      if (lane == 0) partial[warp] = value;
      __syncthreads();
    } else {
      if constexpr (kSite == 0) asm volatile("barrier.cluster.wait;" ::: "memory");
      if (lane < kBlocks)
        InBlockOfCluster(partial, lane)[blockIdx.x % kBlocks * kWarps + warp] = value;
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }
    constexpr int kCount = kBlocks * kWarps;
    const T* of_row = partial + warp / kWarps * kCount;
    if constexpr (kCount >= 16 && (kCount & (kCount - 1)) == 0) {
      constexpr int kWidth = kCount < 32 ? kCount : 32;
      return ReduceInWarp<kWidth>(
          ReduceArray<kCount / kWidth, kWidth>(of_row + lane % kWidth, combine), combine);
    } else {
      return ReduceArray<kCount, 1>(of_row, combine);
    }
  }
}

template <int kLanes, int kRows, int kBlocks, bool kStrided>
template <int kSite, class T, int kCount, class Combine>
inline Vector<T, kCount> RowLayout<kLanes, kRows, kBlocks, kStrided>::ReduceEach(
    Vector<T, kCount> values, Combine combine) {
  static_assert(kBlocks == 1 && !kStrided);
  ReduceEachInWarp<(kLanes < 32 ? kLanes : 32)>(values.lanes, combine);
  if constexpr (kLanes > 32) {
    constexpr int kWarps = kLanes / 32;
    __shared__ alignas(16) T partial[kCount][kRows * kWarps];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (threadIdx.x % 32 == 0) partial[i][threadIdx.x / 32] = values.lanes[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values.lanes[i] = ReduceArray<kWarps, 1>(partial[i] + threadIdx.x / kLanes * kWarps, combine);
  }
  return values;
}

#endif
