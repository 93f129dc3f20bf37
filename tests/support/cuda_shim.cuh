// Enough of CUDA for a host compiler to build and run a generated kernel. Threads run one after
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
#include "portable_product.cuh"
#include "rows.cuh"

static HostLaunch* launch;
static int open_barriers, passed_barriers;
static jmp_buf stop_thread;
__shared__ f32 span_sums alignas(16)[64];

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

// In place of a main loop: one thread calls this, and it runs each span as a block of its own.
template <class Tile>
class PortableProduct {
 public:
  template <class Epilogue>
  static void Run(const Problem& problem, OperandMatrices operands, OperandMatrices plain,
                  Epilogue epilogue) {
    bool is_plain = false;
    for (int row = 0; kIsSplit && row < problem.m * (problem.a_has_batch ? problem.batch : 1);
         ++row)
      is_plain |= isnan(problem.a_units[row]);
    static const Epilogue* finish;
    static int row, span;
    finish = &epilogue;
    HostLaunch* outer = launch;
    HostLaunch one = *outer;
    one.threads = Tile::kLanes;
    for (row = 0; row < problem.batch * problem.m; ++row) {
      for (span = 0; span < problem.n / Tile::kSpan; ++span) {
        for (int i = 0; i < Tile::kSpan; ++i) {
          span_sums[i] = Sum(problem, is_plain ? plain : operands, is_plain, row / problem.m,
                             row % problem.m, span * Tile::kSpan + i);
        }
        RunGrid(&one, [] { (*finish)(span_sums, row, span, threadIdx.x, true); });
      }
    }
    if (one.violation != nullptr) outer->violation = one.violation;
  }

 private:
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;

  template <class T>
  static f64 Dot(const u8* a, const u8* b, int bytes, int a_flip = 0, int b_flip = 0) {
    f64 sum = 0;
    for (int k = 0; k < bytes / sizeof(T); ++k) {
      sum += f64{Widen(reinterpret_cast<const T*>(a)[k ^ a_flip])} *
             Widen(reinterpret_cast<const T*>(b)[k ^ b_flip]) *
             (!(kIsSplit && kIsHalf<T>) || k % 64 < 32);
    }
    return sum;
  }

  static f32 Sum(const Problem& problem, OperandMatrices operands, bool is_plain, int batch,
                 int row, int column) {
    const u8* a = operands.a.data + batch * operands.a.batch_stride + row * operands.a.pitch;
    const u8* b = operands.b.data + batch * operands.b.batch_stride + column * operands.b.pitch;
    const int bytes = operands.a.row_bytes;
    if (!MayAccess(a + bytes - 16, 16, 0, launch->inputs) ||
        !MayAccess(b + bytes - 16, 16, 0, launch->inputs)) {
      return NAN;
    }
    if (is_plain || Tile::kOperands == Operands::kTf32) return Dot<f32>(a, b, bytes);
    if (Tile::kOperands == Operands::kBf16) return Dot<bf16>(a, b, bytes);
    if (!kIsSplit) return Dot<f16>(a, b, bytes);
    const f32 sum =
        Dot<f16>(a, b, bytes) + Dot<f16>(a, b, bytes, 32) + Dot<f16>(a, b, bytes, 0, 32);
    return sum * problem.a_units[problem.a_has_batch * batch * problem.m + row] *
           problem.b_units[problem.b_has_batch * batch * problem.n + column];
  }
};

template <class... Parameters>
void CallKernel(void (*kernel)(Parameters...)) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    kernel(*static_cast<Parameters*>(launch->parameters[kIndex])...);
  }(std::index_sequence_for<Parameters...>());
}
