// How a group of four warps multiplies the stages of one tile by wgmma. hopper.cuh fills them.
#pragma once

#include "common/ampere.cuh"
#include "common/hopper.cuh"
#include "matmul/norms.cuh"
#include "matmul/patches.cuh"

enum class Pairing { kNone, kStacked, kSideBySide };

// The blocks that read each other's loads.
template <class Tile>
inline constexpr int kSharers = Tile::kPairing == Pairing::kNone ? 1 : 2;

// prologue(first, second, the residual's pair, row, pair along K, give) calls give with the two
// elements of A that follow from those. `Tile` also has their type Operand, and kDepth, which is K.
template <class Tile, class Prologue>
class ComputedA {
 public:
  // It brings what the prologue reads into L1, or each step would wait for its own trip to L2.
  ComputedA(const Problem& problem, Corner corner, Prologue prologue) : prologue_(prologue) {
    const int lane = threadIdx.x % 32;
    for (int half = 0; half < 2; ++half)
      rows_[half] = RowAt<Tile>(problem, corner, lane / 4 + 8 * half).number;
    const int end = min(kPairs, (problem.first_step + problem.steps) * 32);
    constexpr f32 kAnyResidual[2] = {};
    f32 any = 0;
#pragma unroll 4
    for (int pair = problem.first_step * 32 + lane * 4; pair < end; pair += 128) {
      for (int down = 0; down < 16; down += 15) {
        prologue(1, 1, kAnyResidual, RowAt<Tile>(problem, corner, down).number, pair,
                 [&](auto first, auto /*second*/) { any += Widen(first); });
      }
    }
    // The assembler would drop loads that nothing depends on.
    if (BitCast<u32>(any) == kNoSum) asm volatile("pmevent 0;");
  }

  // In place, for `values` that lie as sums do.
  void Compute(int step, f32 (&values)[32], const f32 (&residual)[32] = {}) const {
    if (kPairs % 32 != 0 && step == kPairs / 32)
      return ComputePairs<kPairs % 32>(step, values, residual);
    ComputePairs<32>(step, values, residual);
  }

 private:
  static constexpr int kPairs = Tile::kDepth / 2;
  static constexpr u32 kNoSum = 0xffffffff;

  template <int kCount>
  void ComputePairs(int step, f32 (&values)[32], const f32 (&residual)[32]) const {
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      if (i / 4 * 4 >= kCount) {
        values[i] = values[i + 1] = 0;
        continue;
      }
      prologue_(values[i], values[i + 1], residual + i, rows_[i / 2 % 2],
                step * 32 + i / 4 * 4 + threadIdx.x % 4, [&](auto first, auto second) {
                  values[i] = Widen(first);
                  values[i + 1] = Widen(second);
                });
    }
  }

  const Prologue prologue_;
  int rows_[2];
};

template <class Tile>
struct MainLoops {
  using Slot = ::Slot<Tile::kStages>;
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;

  void Release(u32 stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (kSharers<Tile> == 1) {
      if (lane == 0) ring_.empty[stage].Arrive();
    } else {
      if (lane < kSharers<Tile>) ring_.empty[stage].ArriveIn(lane);
    }
  }

  static void PinAll(Sums<Tile>& sums) {
#pragma unroll
    for (auto& block : sums) Pin(block);
  }

  // Sets `sums` to the matmul over the next `steps` stages. `issued` is called with the number of
  // steps that are left, each time that the tensor cores have been given one, and `meanwhile`
  // while they take the last.
  template <class Issued, class... Meanwhile>
  void MultiplyStages(int first_row, int steps, Slot& slot, Sums<Tile>& sums, Issued issued,
                      Meanwhile... meanwhile) {
    const auto start_step = [&](bool adds) {
      ring_.full[slot.stage].Wait(slot.lap);
      const u32 stage = SharedAddress(stages_[slot.stage]);
      const u64 a = Descriptor(stage + first_row * kStepBytes);
      const u64 b = Descriptor(stage + Tile::kRows * kStepBytes);
      FenceWgmma();
      ForEachSlicePair<Tile>([&](int a_slice, int b_slice, bool is_first) {
#pragma unroll
        for (int block = 0; block < kBlocks<Tile>; ++block) {
          Tile::Wgmma(sums[block], a + (block * 64 * kStepBytes + a_slice * kSliceBytes) / 16,
                      b + b_slice * kSliceBytes / 16, adds || !is_first);
        }
      });
      CommitWgmma();
    };
    u32 previous = 0;
    PinAll(sums);
    // Outside the loop, the assembler sees that it needs no earlier sums. So the epilogue before it
    // can have their registers as it goes, and takes up to half the time.
    start_step(false);
#pragma unroll 1
    for (int step = 0;; ++step) {
      issued(steps - 1 - step);
      AwaitWgmma<1>();
      if (step > 0) Release(previous);
      previous = slot.stage;
      ++slot;
      if (step + 1 >= steps) break;
      start_step(true);
    }
    (meanwhile(), ...);
    AwaitWgmma<0>();
    PinAll(sums);
    Release(previous);
  }

  template <class Issued>
  void MultiplyInRuns(int first_row, bool is_plain, Slot slot, Sums<Tile>& sums, Issued issued) {
    ForEachSum<Tile>([&](int block, int i) { sums[block][i] = 0; });
    // The groups are out of step, so that one multiplies while the other adds.
    constexpr int kRun = kStepsPerPromotion<Tile>;
    int steps = first_row == 0 ? kRun : CeilDiv(kRun, 2);
    const auto promote = [&](const auto& multiply) {
      Sums<Tile> part = {};
#pragma unroll 1
      for (int left = problem_.steps; left > 0; left -= steps, steps = kRun) {
        multiply(min(steps, left), left, part);
        ForEachSum<Tile>([&](int block, int i) { sums[block][i] += part[block][i]; });
      }
    };
    if (!kIsSplit || !is_plain) {
      promote([&](int count, int left, Sums<Tile>& part) {
        MultiplyStages(first_row, count, slot, part, [&](int own) { issued(left - count + own); });
      });
      return;
    }
    promote([&](int count, int left, Sums<Tile>& part) {
      ForEachSum<Tile>([&](int block, int i) { part[block][i] = 0; });
#pragma unroll 1
      for (; count > 0; --count, ++slot) {
        ring_.full[slot.stage].Wait(slot.lap);
        const u8* stage = stages_[slot.stage];
        MultiplyPlainly<Tile>(stage + (first_row + threadIdx.x / 32 % 4 * 16) * kStepBytes,
                              stage + Tile::kRows * kStepBytes, part);
        __syncwarp();
        Release(slot.stage);
        issued(--left);
      }
    });
  }

  // Generated code turns what was loaded into A, in registers, while the step before is multiplied.
  template <class Prologue, class Issued>
  void MultiplyComputed(int first_row, Corner corner, Slot slot, f32 (&sums)[Tile::kColumns / 2],
                        Prologue prologue, Issued issued) {
    const int lane = threadIdx.x % 32;
    const int own_row = first_row + threadIdx.x / 32 % 4 * 16;
    const ComputedA<Tile, Prologue> a(problem_, corner, prologue);
    u32 previous = 0;
    Pin(sums);
#pragma unroll 1
    for (int step = 0; step < problem_.steps; ++step, ++slot) {
      ring_.full[slot.stage].Wait(slot.lap);
      u32 loaded[4][4];
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        LoadFragment(stages_[slot.stage] + Swizzled(own_row + lane % 16, slice * 2 + lane / 16),
                     loaded[slice]);
      }
      f32 values[32];
#pragma unroll
      for (int i = 0; i < 32; ++i)
        values[i] = BitCast<Vector<typename Tile::Operand, 2>>(loaded[i / 8][i / 2 % 4])[i % 2];
      a.Compute(problem_.first_step + step, values);
      Pin(values);
      AwaitWgmma<0>();
      if (step > 0) Release(previous);
      Pin(values);
      MultiplyValues(values, previous = slot.stage, step > 0, sums);
      issued(problem_.steps - 1 - step);
    }
    AwaitWgmma<0>();
    Pin(sums);
    Release(previous);
  }

  // A follows from an inner matmul, 64 of its columns at a time, and never leaves the registers. A
  // stage has that matmul's weights in place of A, and its input lies in the ring of patches.
  template <class Input, class Code, class Issued>
  void MultiplyChained(int first_row, Corner corner, u32 nth, Input input,
                       f32 (&sums)[Tile::kColumns / 2], Code code, auto& boxes, Issued issued) {
    const ComputedA<Tile, decltype(code.prologue)> a(problem_, corner, code.prologue);
    const ::Slot<Tile::kPatchStages> own(nth);
    const u64 rows = Descriptor(SharedAddress(input.stages[own.stage]) + first_row * kStepBytes);
    Slot slot(nth * problem_.steps);
    u32 previous = 0;
    input.ring.full[own.stage].Wait(own.lap);
    if constexpr (!kIsSame<decltype(code.norm), int>)
      StandardizeInPlace<Tile>(input.stages[own.stage], first_row, code.norm.epsilon);
    Pin(sums);
#pragma unroll 1
    for (int step = 0; step < problem_.steps; ++step, ++slot) {
      ring_.full[slot.stage].Wait(slot.lap);
      const u64 weights = Descriptor(SharedAddress(stages_[slot.stage]));
      f32 values[32];
      FenceWgmma();
#pragma unroll
      for (int slice = 0; slice < CeilDiv(Tile::kInnerDepth, 16); ++slice) {
        const auto offset = [&](int count) {
          return (slice / 4 * count * kStepBytes + slice % 4 * kSliceBytes) / 16;
        };
        Tile::Wgmma(values, rows + offset(Tile::kRows), weights + offset(64), slice > 0);
      }
      CommitWgmma();
      f32 residual[32] = {};
      boxes.ReadResidual(residual);
      AwaitWgmma<0>();
      Pin(values);
      if (step > 0) Release(previous);
      if (step == problem_.steps - 1 && threadIdx.x % 32 == 0) input.ring.empty[own.stage].Arrive();
      a.Compute(problem_.first_step + step, values, residual);
      boxes.StoreA(values, corner, step);
      MultiplyValues(values, previous = slot.stage, step > 0, sums);
      issued(problem_.steps - 1 - step);
    }
    AwaitWgmma<0>();
    Pin(sums);
    Release(previous);
  }

  // Starts one step, whose A lies in `values` as sums do.
  void MultiplyValues(const f32 (&values)[32], u32 stage, bool adds,
                      f32 (&sums)[Tile::kColumns / 2]) const {
    u32 a[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      a[i / 4][i % 4] = NarrowPair<typename Tile::Operand>(values[2 * i], values[2 * i + 1]);
      asm volatile("" : "+r"(a[i / 4][i % 4]));
    }
    const u64 b = Descriptor(SharedAddress(stages_[stage]) + kStagedRows<Tile> * kStepBytes);
    FenceWgmma();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice)
      Tile::Wgmma(sums, a[slice], b + slice * kSliceBytes / 16, adds || slice > 0);
    CommitWgmma();
  }

  // Of the block's nth tile. `issued` is called once, when the tensor cores have been given all.
  template <class Patches, class Issued>
  void MultiplyPatches(int first_row, u32 nth, Patches patches, Sums<Tile>& sums, Issued issued) {
    using Shape = PatchShape<Tile>;
    Slot slot(Tile::kKeepsB ? 0 : nth * problem_.steps);
    const int count = problem_.steps / Shape::kTaps;
    ::Slot<Tile::kPatchStages> own(nth * count);
    u32 previous = 0, previous_patch = 0;
    const auto release_patch = [&] {
      if (threadIdx.x % 32 == 0) patches.ring.empty[previous_patch].Arrive();
    };
    PinAll(sums);
#pragma unroll 1
    for (int patch = 0; patch < count; ++patch, ++own) {
      if (Tile::kKeepsB && nth < Tile::kTurns) {
        for (int tap = 0; tap < Shape::kTaps; ++tap) ring_.full[slot.stage + tap].Wait(0);
      }
      patches.ring.full[own.stage].Wait(own.lap);
      const u64 a = Descriptor(SharedAddress(patches.stages[own.stage]) + first_row * kStepBytes);
      // Weights that stay need no barrier between the taps.
      constexpr int kTapsAtOnce = Tile::kKeepsB ? Shape::kTaps : 1;
#pragma unroll 1
      for (int first = 0; first < Shape::kTaps; first += kTapsAtOnce) {
        if constexpr (!Tile::kKeepsB) ring_.full[slot.stage].Wait(slot.lap);
        const u64 b = Descriptor(SharedAddress(stages_[slot.stage]));
        const auto multiply = [&]<int kSlices>() {
          FenceWgmma();
#pragma unroll
          for (int i = 0; i < kTapsAtOnce * kSlices * kBlocks<Tile>; ++i) {
            const int block = i % kBlocks<Tile>;
            const int slice = i / kBlocks<Tile> % kSlices;
            const int tap = i / kBlocks<Tile> / kSlices;
            const u32 place = Shape::PlaceOfTap(first + tap) + block * 64;
            Tile::Wgmma(sums[block], a + (place * kStepBytes + slice * kSliceBytes) / 16,
                        b + (tap * kStageBytes<Tile> + slice * kSliceBytes) / 16,
                        patch > 0 || first > 0 || i >= kBlocks<Tile>);
          }
          CommitWgmma();
        };
        if (Shape::kLastSlices == 4 ||
            (problem_.first_step / Shape::kTaps + patch) % Shape::kChunks == Shape::kChunks - 1) {
          multiply.template operator()<Shape::kLastSlices>();
        } else {
          multiply.template operator()<4>();
        }
        if (patch == count - 1 && first + kTapsAtOnce == Shape::kTaps) issued(0);
        AwaitWgmma<1>();
        if (patch > 0 && first == 0) release_patch();
        if constexpr (Tile::kKeepsB) {
          slot.stage += kTapsAtOnce;
        } else {
          if (patch > 0 || first > 0) Release(previous);
          previous = slot.stage;
          ++slot;
        }
      }
      previous_patch = own.stage;
    }
    AwaitWgmma<0>();
    PinAll(sums);
    release_patch();
    if constexpr (!Tile::kKeepsB) Release(previous);
  }

  // A's parts are made in registers. A warp that meets a huge input repeats that step in plain
  // fp32.
  template <class Issued>
  void MultiplyParts(int first_row, Slot slot, f32 (&sums)[Tile::kColumns / 2], Issued issued) {
    const int lane = threadIdx.x % 32;
    const int own_row = first_row + threadIdx.x / 32 % 4 * 16;
    Sums<Tile> of_step;
    auto& part = of_step[0];
#pragma unroll
    for (f32& sum : sums) sum = 0;
    u32 fetched[4][4];
    const auto fetch = [&](Slot from) {
      ring_.full[from.stage].Wait(from.lap);
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        LoadFragment(stages_[from.stage] + Swizzled(own_row + lane % 16, slice * 2 + lane / 16),
                     fetched[slice]);
      }
    };
    fetch(slot);
#pragma unroll 1
    for (int left = problem_.steps; left-- > 0; ++slot) {
      const u8* stage = stages_[slot.stage];
      const u64 b = Descriptor(SharedAddress(stage) + Tile::kRows * kStepBytes);
      const auto multiply = [&](const u32(&a)[4][4], int first_row_of_b, bool adds) {
#pragma unroll
        for (int slice = 0; slice < 4; ++slice) {
          Tile::Wgmma(part, a[slice], b + (first_row_of_b * kStepBytes + slice * kSliceBytes) / 16,
                      adds || slice > 0);
        }
      };
      u32 high[4][4], low[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        high[i / 4][i % 4] = BitCast<u32>(BitCast<f32>(fetched[i / 4][i % 4]) * kTf32Enlargement);
        asm volatile("" : "+r"(high[i / 4][i % 4]));
      }
      FenceWgmma();
      multiply(high, Tile::kColumns, false);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const f32 whole = BitCast<f32>(high[i / 4][i % 4]);
        // Tensor cores drop the last 13 bits, so adding half of those rounds.
        low[i / 4][i % 4] = BitCast<u32>(whole - TruncateToTf32(whole)) + 0x1000;
        asm volatile("" : "+r"(low[i / 4][i % 4]));
      }
      FenceWgmma();
      multiply(low, 0, true);
      multiply(high, 0, true);
      CommitWgmma();
      issued(left);
      // In four short chains, since the assembler may put them in front of an instruction.
      f32 largest[4] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i)
        largest[i % 4] = fmaxf(largest[i % 4], fabsf(BitCast<f32>(high[i / 4][i % 4])));
      const bool is_plain =
          __any_sync(~0U, fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])) >=
                              input_limit_ * kTf32Enlargement);
      if (Slot next = slot; left > 0) {
        ++next;
        fetch(next);
      }
      AwaitWgmma<0>();
      Pin(part);
      if (is_plain) {
#pragma unroll
        for (f32& sum : part) sum = 0;
        MultiplyPlainlyByScalars<Tile>(stage + own_row * kStepBytes,
                                       stage + Tile::kRows * kStepBytes, of_step,
                                       Tf32Range::At(problem_.tf32_range).weight_unit);
        __syncwarp();
      }
      Release(slot.stage);
      const f32 unit = is_plain ? 1 : kTf32SumUnit;
#pragma unroll
      for (int i = 0; i < Tile::kColumns / 2; ++i) sums[i] = fma(part[i], unit, sums[i]);
    }
  }

  const Problem& problem_;
  u8 (&stages_)[Tile::kStages][kStageBytes<Tile>];
  Ring<Tile::kStages>& ring_;
  const f32 input_limit_;
};
