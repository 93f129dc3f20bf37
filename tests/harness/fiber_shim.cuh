// Runs a kernel whose threads keep state across barriers, as it is: each thread has a stack of its
// own, and runs until it must wait. It follows cuda_shim.cuh.
#pragma once

#include <stdlib.h>
#include <ucontext.h>

namespace fibers {

constexpr int kMostThreads = 1024;
constexpr int kStackBytes = 256 << 10;
constexpr int kNamedBarriers = 16;

struct Barrier {
  int arrived, phase;
};

static Barrier barriers[kNamedBarriers + kMostThreads / 32];
static jmp_buf scheduler, waiting[kMostThreads];
static bool has_ended[kMostThreads], has_moved;
static void (*body)();

static void Arrive(int number, int threads) {
  Barrier& barrier = barriers[number];
  has_moved = true;
  if (++barrier.arrived == threads) barrier = {0, barrier.phase + 1};
}

static void Wait(int number, int threads) {
  const int phase = barriers[number].phase;
  Arrive(number, threads);
  while (barriers[number].phase == phase) {
    if (_setjmp(waiting[threadIdx.x]) == 0) _longjmp(scheduler, 1);
  }
}

static void Start() {
  static char* stacks = static_cast<char*>(malloc(size_t{kMostThreads} * kStackBytes));
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks + size_t{threadIdx.x} * kStackBytes, .ss_size = kStackBytes};
  makecontext(
      &context,
      [] {
        body();
        has_ended[threadIdx.x] = has_moved = true;
        _longjmp(scheduler, 1);
      },
      0);
  setcontext(&context);
}

// Blocks take their threads in opposite orders, so that a missing barrier shows either way.
static void RunBlock() {
  static unsigned turn, left;
  memset(barriers, 0, sizeof(barriers));
  memset(has_ended, 0, sizeof(has_ended));
  memset(tile_sums, 0xff, sizeof(tile_sums));
  for (turn = 0, left = launch->threads; left > 0; ++turn) {
    const unsigned number = turn % launch->threads;
    if (number == 0 && turn > 0 && !std::exchange(has_moved, false)) {
      launch->violation = "a barrier that some skip";
      return;
    }
    threadIdx.x = blockIdx.x % 2 == 0 ? number : launch->threads - 1 - number;
    if (has_ended[threadIdx.x]) continue;
    if (_setjmp(scheduler) == 0)
      turn < launch->threads ? Start() : _longjmp(waiting[threadIdx.x], 1);
    left -= has_ended[threadIdx.x];
  }
}

}  // namespace fibers

static void RunGridOnFibers(HostLaunch* grid, void (*thread)()) {
  launch = grid;
  fibers::body = thread;
  gridDim.x = grid->blocks;
  for (blockIdx.x = 0; blockIdx.x < grid->blocks; ++blockIdx.x) fibers::RunBlock();
}

static void SyncThreadsOf(int barrier, int threads) { fibers::Wait(barrier, threads); }

static void ArriveAt(int barrier, int threads) { fibers::Arrive(barrier, threads); }

// What each thread of the warp has given. It holds until the next exchange is over.
template <class T>
static const T* FromWarp(T value) {
  static T values[2][fibers::kMostThreads];
  const int barrier = fibers::kNamedBarriers + threadIdx.x / 32;
  T* of_turn = values[fibers::barriers[barrier].phase % 2];
  of_turn[threadIdx.x] = value;
  fibers::Wait(barrier, 32);
  return of_turn + threadIdx.x / 32 * 32;
}

static f32 __shfl_xor_sync(u32, f32 value, int distance) {
  return FromWarp(value)[threadIdx.x % 32 ^ distance];
}

static u8* DynamicShared() { return reinterpret_cast<u8*>(tile_sums); }
static u32 SharedAddress(const void* shared) {
  return static_cast<const u8*>(shared) - DynamicShared();
}

// A row of an operand that is not swizzled.
template <class Tile>
[[gnu::optimize("O2")]] static void ReadRow(u64 descriptor, int row, f32* to) {
  using Operand = typename Tile::Operand;
  for (int chunk = 0; chunk < 2; ++chunk) {
    const u32 unit = descriptor % 0x4000 + chunk * (descriptor >> 16) % 0x4000 +
                     row / 8 * (descriptor >> 32) + row % 8;
    if (unit * 16 >= Tile::kSharedBytes) launch->violation = "an operand beyond shared memory";
    for (u32 lane = 0; lane < 16 / sizeof(Operand); ++lane)
      *to++ = Widen(reinterpret_cast<const Operand*>(DynamicShared() + unit * 16)[lane]);
  }
}

// The thread's own row of an operand in registers.
template <class Tile>
static void ReadRow(const u32 (&fragment)[4], int row, f32* to) {
  using Word = Vector<typename Tile::Operand, 4 / sizeof(typename Tile::Operand)>;
  const Vector<Word, 4>* quad = FromWarp(BitCast<Vector<Word, 4>>(fragment)) + row % 8 * 4;
  for (int word = 0; word < 8; ++word) {
    for (const auto lane : quad[word % 4].lanes[word / 4 * 2 + row / 8 % 2].lanes)
      *to++ = Widen(lane);
  }
}

// One thread's share of an instruction.
template <class Tile, int kSums>
[[gnu::optimize("O2")]] static void EmulateWgmma(f32 (&sums)[kSums], const auto& a, u64 b,
                                                 bool adds) {
  constexpr int kLanes = 16 / sizeof(typename Tile::Operand);
  f32 rows[2][2 * kLanes], column[2 * kLanes];
  for (int half = 0; half < 2; ++half)
    ReadRow<Tile>(a, threadIdx.x / 32 % 4 * 16 + half * 8 + threadIdx.x % 32 / 4, rows[half]);
  for (int i = 0; i < kSums / 2; ++i) {
    ReadRow<Tile>(b, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, column);
    for (int half = 0; half < 2; ++half) {
      f32& sum = sums[i / 2 * 4 + half * 2 + i % 2];
      if (!adds) sum = 0;
      for (int k = 0; k < 2 * kLanes; ++k) sum += rows[half][k] * column[k];
    }
  }
}

template <class T>
static T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
static T max(T a, T b) {
  return a < b ? b : a;
}
static void PrefetchLine(const void* line) { MayAccess(line, 1, 0, launch->inputs); }
static u32 Anew(u32 value) { return value; }
static int WarpNumber() { return threadIdx.x / 32; }
template <int kPending>
static void AwaitBoxes() {}
static void CommitBulk() {}
static void StoreBulk(void* to, const void* from, u32 bytes) {
  for (u32 i = 0; i < bytes / 16; ++i)
    Store(static_cast<uint4*>(to) + i, Load<1>(static_cast<const uint4*>(from) + i)[0]);
}
static void PublishShared() {}
static void FenceWgmma() {}
static void CommitWgmma() {}
template <int kPending>
static void AwaitWgmma() {}
static void Pin(auto& /*sums*/) {}

static void CopyVector(u8* shared, const u8* global, bool exists) {
  Store(reinterpret_cast<uint4*>(shared),
        Load<1>(reinterpret_cast<const uint4*>(global), exists)[0]);
}
static void CommitCopies() {}
template <int kPending>
static void AwaitCopies() {}
static void __syncwarp() { FromWarp(0); }

static void LoadFragment(const void* own, u32 (&fragment)[4]) {
  const auto* rows = FromWarp(static_cast<const u32*>(own));
  for (int i = 0; i < 4; ++i) fragment[i] = rows[i * 8 + threadIdx.x % 32 / 4][threadIdx.x % 4];
  __syncwarp();
}

template <Operands kOperands>
static void Mma(const u32 (&a)[4], const u32 (&b)[4], f32* sums) {
  struct Both {
    u32 a[4], b[4];
  };
  const Both* all = FromWarp(Both{{a[0], a[1], a[2], a[3]}, {b[0], b[1], b[2], b[3]}});
  const auto element = [](u32 pair, int k) {
    const u16 bits = pair >> k % 2 * 16;
    return kOperands == Operands::kF16 ? Widen(f16{bits}) : Widen(bf16{bits});
  };
  for (int i = 0; i < 8; ++i) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      sums[i] += element(all[row * 4 + k % 8 / 2].a[i / 2 % 2 + k / 8 * 2], k) *
                 element(all[column * 4 + k % 8 / 2].b[i / 4 + k / 8 * 2], k);
    }
  }
}

#define __syncthreads() SyncThreadsOf(0, launch->threads)
#include "conv/held_weights.cuh"
#include "conv/persistent.cuh"
#include "matmul/depthwise.cuh"
#undef __syncthreads
