// How a generated kernel describes a convolution. codegen/conv/patch_layout.h explains cells and
// planes, and codegen/conv/tilings.h bricks and passes. Places in the patch count units of 16
// bytes.
//
// The description is a struct, `Tile` here:
//   kOperands, kIsSplit    How the operands are stored. A split patch has its low parts behind its
//   kPartUnits             high parts, each of this size, and kZeroUnits of zeros come last.
//   kGroups, kBricks       The groups of four warps, and the bricks of each.
//   kPhases, kColumns      A brick has this many sums for each of its cells.
//   kRounds, kGathers      How often the patch is filled, and the calls of `gather` that fill it.
//   kBrickPitch            From one run of 8 cells in a brick to the next.
//   BrickPlace             Where a group's bricks begin. Groups lie kGroupUnits apart.
//   kStages, kRefills      The steps of weights that shared memory holds, and if there are more.
//   StepAt, WeightsAt      The products of a round, and their weights.
//   FirstStep(p)           Where the steps of phase p begin, counted over all passes.
//   Leftover(p)            The slices in its last step, or 0 if that is whole.
//   kUnrolledSteps         1, unless there are few.
//   kStaged..., StagedPlace  Where each sum lies in shared memory for the epilogue.
//   kStagedInputs          Where the epilogue's small inputs lie there, in bytes.
//   At(block)              The tile that a block takes.
#pragma once

#include "conv/staged_inputs.cuh"
#include "matmul/problem.cuh"

// Its first channel within the group, and its first cell.
struct Place {
  u32 pass, channel, group, w, h, d, image;
};

// One instruction for each brick. It takes 32 bytes of a stage, and two chunks of the patch. The
// second is zeros if it lies 0 apart.
struct Slice {
  u32 place_and_apart;  // 16 bits each, as in a descriptor.

  u32 place() const { return place_and_apart % 0x10000; }
  u32 apart() const { return place_and_apart / 0x10000; }
};

struct alignas(16) Step {
  static constexpr int kSlices = 4;
  Slice slices[kSlices];
};

// Where a stage of weights begins along K, in elements.
struct alignas(8) AlongK {
  int first, per_round;
};

template <class Half, class A, class B>
inline u32 PairOf(A low, B high) {
  if constexpr (kIsSame<A, Half> && kIsSame<B, Half>) {
    return low.bits | u32{high.bits} << 16;
  } else {
    return NarrowPair<Half>(Widen(low), Widen(high));
  }
}

// What a split convolution needs to repeat a tile in plain fp32.
struct PlainWeights {
  Matrix packed;
  const f32* tf32_range;
};

// Enlarges a thread's inputs, and splits them into a tf32 part and the rest.
struct Splitter {
  bool keeps_whole = false;  // For plain fp32, which reads the high parts alone.
  f32 largest = 0;

  void Split(f32& high, f32& low) {
    largest = fmaxf(largest, fabsf(high));
    const f32 enlarged = high * kTf32Enlargement;
    if (!keeps_whole) high = RoundToTf32(enlarged);
    low = enlarged - high;
  }
};

// Takes the values of one place in the patch.
template <class Tile>
struct Put {
  uint4* place;
  bool exists;
  Splitter& splitter;

  void operator()(auto a, auto b, auto c, auto d, auto e, auto f, auto g, auto h) const {
    using Half = typename Tile::Operand;
    const uint4 unit = {PairOf<Half>(a, b), PairOf<Half>(c, d), PairOf<Half>(e, f),
                        PairOf<Half>(g, h)};
    if (exists) *place = unit;
  }

  // Two places. Half of the threads store their second first, which spreads them over all banks.
  template <class... Values>
    requires(sizeof...(Values) == 16)
  void operator()(Values... values) const {
    using Half = typename Tile::Operand;
    const u16 halves[] = {u16(PairOf<Half>(values, Half{}))...};
    const u32 swaps = threadIdx.x / 4 % 2;
#pragma unroll
    for (u32 turn = 0; turn < 2; ++turn) {
      const u32 chosen = turn ^ swaps ? 0x7632 : 0x5410;
      const auto both = [&](int lane) { return halves[lane] | u32{halves[lane + 8]} << 16; };
      const auto pair = [&](int lane) { return __byte_perm(both(lane), both(lane + 1), chosen); };
      const uint4 unit = {pair(0), pair(2), pair(4), pair(6)};
      if (exists) place[turn ^ swaps] = unit;
    }
  }

  void operator()(f32 a, f32 b, f32 c, f32 d) const {
    Vector<f32, 4> high = {{a, b, c, d}};
    Vector<f32, 4> low;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Tile::kIsSplit) {
        splitter.Split(high.lanes[i], low.lanes[i]);
      } else {
        high.lanes[i] = RoundToTf32(high[i]);
      }
    }
    if (exists) *place = BitCast<uint4>(high);
    if (exists && Tile::kIsSplit) place[Tile::kPartUnits] = BitCast<uint4>(low);
  }
};

// Calls visit(place in the patch, place along K) once for each 4 inputs that a phase, counted over
// all passes, multiplies in a round. The slices of the low parts say which those are, and they meet
// the whole weights.
template <class Tile, class Visit>
inline void ForEachChunk(u32 phase, u32 round, Visit visit) {
  constexpr u32 kChunks = 2 * Step::kSlices;
  const u32 unused = (Step::kSlices - Tile::Leftover(phase)) % Step::kSlices * 2;
#pragma unroll 1
  for (u32 i = Tile::FirstStep(phase) * kChunks; i + unused < Tile::FirstStep(phase + 1) * kChunks;
       ++i) {
    const Slice slice = Tile::StepAt(i / kChunks).slices[i % kChunks / 2];
    const AlongK along = Tile::WeightsAt(i / kChunks);
    if (slice.place() >= Tile::kPartUnits && (i % 2 == 0 || slice.apart() != 0)) {
      visit(slice.place() - Tile::kPartUnits + i % 2 * slice.apart(),
            along.first + round * along.per_round + i % kChunks * 4);
    }
  }
}

inline f32 PlainDot(const uint4* place, const f32* weights, f32 weight_unit) {
  const auto inputs = BitCast<Vector<f32, 4>>(*place);
  const Vector<f32, 4> factors = Load<4>(weights);
  f32 sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum = fma(inputs[i], factors[i] * weight_unit, sum);
  return sum;
}

// A loop from `first` that is as long in every thread, so that it can be unrolled.
template <int kEnd, int kStep, int kUnroll, class Body>
inline void ForEach(u32 first, Body body) {
#pragma unroll kUnroll
  for (u32 offset = 0; offset < kEnd; offset += kStep)
    body(first + offset, kEnd % kStep == 0 || first + offset < kEnd);
}

// L1 holds too few loads in flight to hide the latency of memory. So each block has L2 fetch what a
// later one will read, taking that to be an equal share of each plane of its images.
template <int kImages, int kPlanes, i64 kPlaneBytes, int kBlocks, int kThreads>
inline void PrefetchShare(const void* images, u32 block, i64 count) {
#ifdef __CUDA_ARCH__
  constexpr int kLines = (kPlaneBytes / kBlocks + 127) / 128;
  const i64 share = block % kBlocks * kPlaneBytes / kBlocks;
  ForEach<kImages * kPlanes * kLines, kThreads, 1>(threadIdx.x, [&](u32 line, bool exists) {
    const i64 at = (i64{block / kBlocks} * kImages * kPlanes + line / kLines) * kPlaneBytes +
                   share + line % kLines * 128;
    if (exists && at < count * kPlanes * kPlaneBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(images) + at));
  });
#endif
}

// Neighbouring elements of an output.
struct Run {
  i64 first;
  int length;
};

// L2 takes several times as long for a part of a sector as for a whole one. So an output whose rows
// are not aligned is collected in shared memory, with each run as far into its sector as it will be
// in `out`. All threads call this, to store the runs with one part of a sector at each end.
template <int kRuns, int kPitch, int kThreads, class T, class RunAt>
inline void StoreRuns(T* collected, T* out, RunAt run_at);

#ifdef __CUDA_ARCH__
template <int kRuns, int kPitch, int kThreads, class T, class RunAt>
inline void StoreRuns(T* collected, T* out, RunAt run_at) {
  constexpr int kSector = 32 / sizeof(T);
  constexpr int kVector = kSector / 2;
  const int lane = threadIdx.x % 32;
  __syncthreads();
  ForEach<kRuns, kThreads / 32, 2>(
      __shfl_sync(~0U, threadIdx.x / 32, 0), [&](u32 number, bool exists) {
        const Run run = run_at(number);
        const int begin = u32(run.first) % kSector;
        const int end = exists ? begin + run.length : 0;
        const int whole_begin = begin == 0 ? 0 : kSector;
        const int whole_end = max(end & -kSector, whole_begin);
        const T* from = collected + number * kPitch;
        T* to = out + (run.first - begin);
#pragma unroll
        for (int first = 0; first < kPitch - kSector; first += 32 * kVector) {
          const int at = whole_begin + first + lane * kVector;
          if (at < whole_end)
            *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
        }
        const bool is_head = lane < kSector;
        const int at = is_head ? lane : whole_end + lane - kSector;
        if (at >= begin && at < end && (!is_head || begin > 0)) to[at] = from[at];
      });
  __syncthreads();
}
#endif
