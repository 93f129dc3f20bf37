// What happens between two iterations of a loop. runtime/loop_edge.cc has the same structures.
#pragma once

#include "common/storage.cuh"

extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(u64 handle, u32 value);

struct EdgeCopy {
  const u8* from;
  u8* to;
  i64 bytes;
  i64 stride;  // Between the targets of two iterations.
};

struct EdgeWork {
  EdgeCopy copies[96];
  i64* iteration;
  const u8* condition;
  i64 trips, most_trips;
  u64 handle;
  i64* fault;
  int copy_count;
  bool is_end, advances, has_handle, holds_loops;
};

template <class Unit>
inline void CopyUnits(const u8* from, u8* to, i64 bytes) {
  const i64 threads = i64{gridDim.x} * blockDim.x;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / i64{sizeof(Unit)}; i += threads)
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
}

// One that advances has a single block.
extern "C" __global__ void loop_edge(const __grid_constant__ EdgeWork work) {
  constexpr i64 kEndlessLoop = -4;
  const i64 finished = work.is_end ? *work.iteration : -1;
  for (int i = 0; i < work.copy_count; ++i) {
    const EdgeCopy& copy = work.copies[i];
    u8* to = copy.to + finished * copy.stride;
    const u64 all = BitCast<u64>(copy.from) | BitCast<u64>(to) | copy.bytes;
    if (all % 16 == 0) {
      CopyUnits<uint4>(copy.from, to, copy.bytes);
    } else if (all % 4 == 0) {
      CopyUnits<u32>(copy.from, to, copy.bytes);
    } else {
      CopyUnits<u8>(copy.from, to, copy.bytes);
    }
  }
  __syncthreads();
  if (!work.advances || threadIdx.x != 0) return;
  const i64 done = *work.iteration = finished + 1;
  if (!work.has_handle) return;
  bool goes_on = done < work.trips && (work.condition == nullptr || *work.condition != 0);
  if (goes_on && done >= work.most_trips) {
    *work.fault = kEndlessLoop;
    goes_on = false;
  }
  // The flag is in host memory, and slow to read.
  if (work.holds_loops && *static_cast<volatile i64*>(work.fault) == kEndlessLoop) goes_on = false;
  cudaGraphSetConditional(work.handle, goes_on);
}
