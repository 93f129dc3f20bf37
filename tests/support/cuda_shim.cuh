// Enough of CUDA for a host compiler to build and run a loop or a row kernel. Threads run one after
// another. A thread stops at the first barrier that is still closed; once all have stopped there,
// it opens, and they start again from the top.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <string.h>

#include <utility>

#include "host_launch.h"

#define __global__
#define __shared__ [[gnu::section("shared_memory")]] static
#define __launch_bounds__(...)

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx;

#include "math.cuh"
#include "rows.cuh"

static HostLaunch* launch;
static int open_barriers, passed_barriers;
static jmp_buf stop_thread;

// The linker marks both ends of the section, if a kernel has shared memory.
extern "C" [[gnu::weak]] char __start_shared_memory[], __stop_shared_memory[];

static void __syncthreads() {
  if (passed_barriers++ == open_barriers) _longjmp(stop_thread, 1);
}

static bool MayAccess(const void* address, size_t bytes, int first_buffer, int buffers) {
  if (reinterpret_cast<size_t>(address) % bytes != 0) {
    launch->violation = "a misaligned access";
    return false;
  }
  const void* end = static_cast<const char*>(address) + bytes;
  if (address >= __start_shared_memory && end <= __stop_shared_memory) return true;
  for (int i = first_buffer; i < first_buffer + buffers; ++i) {
    if (address >= launch->buffers[i].first && end <= launch->buffers[i].last) return true;
  }
  launch->violation = "an access out of bounds";
  return false;
}

template <int kLanes, class T>
Vector<T, kLanes> CheckedLoad(const T* from, bool mask = true) {
  return Load<kLanes>(from, mask && MayAccess(from, sizeof(T) * kLanes, 0, launch->inputs));
}

template <class T, class... Values>
void CheckedStore(T* to, Values... values) {
  if (MayAccess(to, sizeof(T) * sizeof...(Values), launch->inputs, launch->outputs)) {
    Store(to, values...);
  }
}

#define Load CheckedLoad
#define Store CheckedStore

template <int kLanes, int kRows, int kBlocks, bool kStrided>
void RowLayout<kLanes, kRows, kBlocks, kStrided>::Start() {
  if (launch->threads != kLanes * kRows || launch->cluster != kBlocks) {
    launch->violation = "a launch that does not fit the row layout";
  }
}

template <int kLanes, int kRows, int kBlocks, bool kStrided>
template <int kSite, class T, class Combine>
T RowLayout<kLanes, kRows, kBlocks, kStrided>::Reduce(T value, Combine combine) {
  constexpr int kCount = kLanes * kBlocks;
  static T of_rows[kRows][kCount];
  T* values = of_rows[Row<i64>() % kRows];
  const bool arrives = passed_barriers == open_barriers;
  if (arrives) values[Lane()] = value;
  if (arrives && Lane() == kCount - 1) {
    for (int step = 1; step < kCount; step *= 2) {
      for (int i = 0; i + step < kCount; i += 2 * step) {
        values[i] = combine(values[i], values[i + step]);
      }
    }
  }
  __syncthreads();
  return values[0];
}

// Returns how many threads stopped at a barrier.
static unsigned RunCluster(unsigned first_block, void (*thread)()) {
  static unsigned stopped;
  stopped = 0;
  for (blockIdx.x = first_block; blockIdx.x < first_block + launch->cluster; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < launch->threads; ++threadIdx.x) {
      passed_barriers = 0;
      if (_setjmp(stop_thread) == 0) {
        thread();
      } else {
        ++stopped;
      }
    }
  }
  return stopped;
}

static void RunGrid(HostLaunch* grid, void (*thread)()) {
  launch = grid;
  for (unsigned block = 0; block < grid->blocks; block += grid->cluster) {
    for (open_barriers = 0; const unsigned stopped = RunCluster(block, thread);) {
      if (stopped != grid->threads * grid->cluster) grid->violation = "a barrier that some skip";
      ++open_barriers;
    }
  }
}

template <class... Parameters>
void CallKernel(void (*kernel)(Parameters...)) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    kernel(*static_cast<Parameters*>(launch->parameters[kIndex])...);
  }(std::index_sequence_for<Parameters...>());
}
