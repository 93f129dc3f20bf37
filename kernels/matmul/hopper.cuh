// A matmul by TMA and wgmma. Each block stays on its multiprocessor and takes tile after tile: one
// thread keeps a ring of stages full, and one or two groups of four warps multiply.
//
// `Tile` also has:
//   kPairing   Which tiles the two blocks of a cluster take. They load their common operand once.
//   kRowsOfA   Those that are loaded. A few rows need no whole tile of zeros.
//   kStreamsA, kStreamsB  No later tile reads the same part of that operand.
//   kIsLight   Two blocks fit a multiprocessor, so one can start beside the kernel before it.
//   kHasWeights  No earlier kernel writes or chooses B.
//   kKeepsB    Every lap of the ring would load the same B.
//   kPromotes  The sums move to other registers every few steps.
//   kBoxes     See tma_epilogue.cuh. With 0, the sums leave in pairs or in pieces.
//   Wgmma      The instruction for 64 rows of the tile.
// With kGroups of 1, a block that is not light has two groups that take tiles in turn, so that
// one's epilogue overlaps the other's loop.
#pragma once

#include "common/ampere.cuh"
#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "matmul/tma_epilogue.cuh"

enum class Pairing { kNone, kStacked, kSideBySide };

struct OperandMaps {
  const TensorMap& a;
  const TensorMap& b;
};

template <class Tile>
class HopperGemm {
 public:
  // `plain` describes the fp32 operands that halves came from. With tf32 parts, its `b` describes
  // B's low parts. If A's rows are windows of an image, window(row, k) says where they lie in it.
  template <class Transform, class Epilogue, class Prefetch, class Window>
  static void Run(const Problem& problem, OperandMaps maps, OperandMaps plain, Transform transform,
                  Epilogue epilogue, Prefetch prefetch, Window window) {
    extern __shared__ __align__(1024) u8 shared[];
    HopperGemm gemm(problem, plain.b, *reinterpret_cast<Memory*>(shared));
    if (threadIdx.x == kProducer) {
      PrefetchMap(maps.a);
      PrefetchMap(maps.b);
      if constexpr (kHasParts) PrefetchMap(plain.b);
      if constexpr (Tile::kBoxes > 0) PrefetchMap(epilogue.result);
    }
    gemm.InitBarriers();
    if (Tile::kHasWeights && threadIdx.x == kProducer) gemm.FetchWeights(maps.b);
    __syncwarp();
    if constexpr (Tile::kHasWeights) gemm.LoadInputLimit();
    AwaitEarlierKernels();
    if constexpr (!Tile::kHasWeights) gemm.LoadInputLimit();
    const bool is_plain = NeedsPlainFp32<Tile>(problem);
    const int group = __shfl_sync(~0U, threadIdx.x / 128, 0);
    if (group == kConsumers) {
      if constexpr (!Tile::kIsLight) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      if (threadIdx.x == kProducer) gemm.Produce(is_plain ? plain : maps, is_plain, window);
      __syncwarp();
      // A block must outlive its partner's arrivals on its barriers.
      if constexpr (kCluster > 1) SyncCluster();
    } else {
      if constexpr (!Tile::kIsLight) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
      gemm.Consume(group, is_plain, transform, epilogue, prefetch);
      if constexpr (kCluster > 1) SyncCluster();
    }
  }

 private:
  static constexpr bool kStacked = Tile::kPairing == Pairing::kStacked;
  static constexpr bool kSideBySide = Tile::kPairing == Pairing::kSideBySide;
  static constexpr int kCluster = kStacked || kSideBySide ? 2 : 1;
  static constexpr bool kTakesTurns = Tile::kGroups == 1 && !Tile::kIsLight;
  static constexpr int kConsumers = kTakesTurns ? 2 : Tile::kGroups;
  static constexpr int kProducer = 128 * kConsumers;
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;
  static constexpr bool kHasParts = Tile::kOperands == Operands::kTf32Parts;
  static constexpr int kStepElements = kStepBytes / ElementBytes(Tile::kOperands);
  // Their weights are loaded before the earlier kernels end. Only those say whether a split
  // matmul's halves will do.
  static constexpr int kEarlySteps = Tile::kHasWeights && !kIsSplit ? Tile::kStages : 0;
  static constexpr int kPrefetchSteps = 6;
  using Order = TileOrder<Tile::kRows*(kStacked ? 2 : 1), Tile::kColumns*(kSideBySide ? 2 : 1)>;
  using Slot = ::Slot<Tile::kStages>;

  struct Memory {
    u8 stages[Tile::kStages][kStageBytes<Tile>];
    u8 of_warps[4 * kConsumers][Tile::kBoxes > 0 ? Tile::kBoxes* kBoxBytes : kPieceBytes];
    Ring<Tile::kStages> ring;
    Barrier turn[2], residual[4 * kConsumers];
  };
  static_assert(sizeof(Memory) <= Tile::kSharedBytes);

  HopperGemm(const Problem& problem, const TensorMap& low_b, Memory& memory)
      : problem_(problem), low_b_(low_b), order_(problem), memory_(memory) {}

  void InitBarriers() {
    if (threadIdx.x == 0) {
      memory_.ring.Init(1, 4 * Tile::kGroups * kCluster);
      for (Barrier& barrier : memory_.turn) barrier.Init(4);
      if constexpr (Tile::kStagesResidual) {
        for (Barrier& barrier : memory_.residual) barrier.Init(1);
      }
      PublishBarriers();
    }
    __syncwarp();
    if constexpr (kCluster > 1) {
      SyncCluster();
    } else {
      __syncthreads();
    }
  }

  void LoadInputLimit() {
    if constexpr (kHasParts) input_limit_ = Tf32Range::StartLoadingInputLimit(problem_.tf32_range);
  }

  static u32 Rank() { return blockIdx.x % kCluster; }
  // The number, among all, of this block's nth tile.
  static u32 TileNumber(u32 nth) { return (nth * gridDim.x + blockIdx.x) / kCluster; }

  Corner CornerOf(u32 nth) const {
    Corner corner = order_[TileNumber(nth)];
    if constexpr (kStacked) corner.row += Rank() * Tile::kRows;
    if constexpr (kSideBySide) corner.column += Rank() * Tile::kColumns;
    return corner;
  }

  // Also says how many bytes the stage waits for.
  void LoadB(const TensorMap& map, Corner corner, int step, int k, u32 stage) {
    Barrier& full = memory_.ring.full[stage];
    full.ArriveExpecting((Tile::kRowsOfA + kRowsOfB<Tile>)*kStepBytes);
    if (kStacked && step % kCluster != Rank()) return;
#pragma unroll
    for (int first = 0; first < kRowsOfB<Tile>; first += Tile::kColumns) {
      LoadBox(first == 0 ? map : low_b_, k, corner.column, problem_.MatrixOfB(corner.batch),
              memory_.stages[stage] + (Tile::kRows + first) * kStepBytes, full,
              CachePolicy(Tile::kStreamsB), kStacked);
    }
  }

  void FetchWeights(const TensorMap& map) {
    constexpr int kMostSteps = (96 << 10) / (Tile::kColumns * kStepBytes);
    const Corner corner = CornerOf(0);
#pragma unroll 1
    for (int step = 0; step < problem_.steps; ++step) {
      if (step < kEarlySteps) {
        LoadB(map, corner, step, step * kStepElements, step);
      } else if (Tile::kIsLight && step < kMostSteps) {
        const int batch = problem_.MatrixOfB(corner.batch);
        PrefetchBox(map, step * kStepElements, corner.column, batch);
        if constexpr (kHasParts) PrefetchBox(low_b_, step * kStepElements, corner.column, batch);
      } else {
        break;
      }
    }
  }

  template <class Window>
  void Produce(OperandMaps maps, bool is_plain, Window window) {
    const int step_elements = is_plain ? kStepBytes / 4 : kStepElements;
    Slot slot(0);
    for (u32 nth = 0; TileNumber(nth) < order_.count; ++nth) {
      const Corner corner = CornerOf(nth);
      for (int step = 0; step < problem_.steps; ++step, ++slot) {
        const int k = step * step_elements;
        if (nth > 0 || step >= kEarlySteps) {
          memory_.ring.empty[slot.stage].Wait(slot.lap - 1);
          if (Tile::kKeepsB && slot.lap > 0) {
            memory_.ring.full[slot.stage].ArriveExpecting(Tile::kRowsOfA * kStepBytes);
          } else {
            LoadB(maps.b, corner, step, k, slot.stage);
          }
        }
        if (kSideBySide && step % kCluster != Rank()) continue;
        Barrier& full = memory_.ring.full[slot.stage];
        u8* stage = memory_.stages[slot.stage];
        if constexpr (!kIsSame<Window, int>) {
          // With split-K, the batch holds the slices.
          const int before = corner.batch * problem_.steps * kStepElements;
          LoadWindows(maps.a, window(corner.row, before + k), stage, full, kSideBySide);
        } else {
          LoadBox(maps.a, k, corner.row, problem_.a_has_batch ? corner.batch : 0, stage, full,
                  CachePolicy(Tile::kStreamsA), kSideBySide);
        }
      }
    }
  }

  void Release(u32 stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (kCluster == 1) {
      if (lane == 0) memory_.ring.empty[stage].Arrive();
    } else {
      if (lane < kCluster) memory_.ring.empty[stage].ArriveIn(lane);
    }
  }

  static void PinAll(Sums<Tile>& sums) {
#pragma unroll
    for (auto& block : sums) Pin(block);
  }

  // Sets `sums` to the matmul over the next `steps` stages. `issued` is called with the number of
  // steps that are left, each time that the tensor cores have been given one.
  template <class Issued>
  void MultiplyStages(int first_row, int steps, Slot& slot, Sums<Tile>& sums, Issued issued) {
    u32 previous = 0;
    __builtin_assume(steps > 0);
    PinAll(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++slot) {
      memory_.ring.full[slot.stage].Wait(slot.lap);
      const u32 stage = SharedAddress(memory_.stages[slot.stage]);
      const u64 a = Descriptor(stage + first_row * kStepBytes);
      const u64 b = Descriptor(stage + Tile::kRows * kStepBytes);
      FenceWgmma();
      ForEachSlicePair<Tile>([&](int a_slice, int b_slice, bool is_first) {
#pragma unroll
        for (int block = 0; block < kBlocks<Tile>; ++block) {
          Tile::Wgmma(sums[block], a + (block * 64 * kStepBytes + a_slice * kSliceBytes) / 16,
                      b + b_slice * kSliceBytes / 16, step > 0 || !is_first);
        }
      });
      CommitWgmma();
      issued(steps - 1 - step);
      AwaitWgmma<1>();
      if (step > 0) Release(previous);
      previous = slot.stage;
    }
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
        memory_.ring.full[slot.stage].Wait(slot.lap);
        const u8* stage = memory_.stages[slot.stage];
        MultiplyPlainly<Tile>(stage + (first_row + threadIdx.x / 32 % 4 * 16) * kStepBytes,
                              stage + Tile::kRows * kStepBytes, part);
        __syncwarp();
        Release(slot.stage);
        issued(--left);
      }
    });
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
      memory_.ring.full[from.stage].Wait(from.lap);
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        LoadFragment(
            memory_.stages[from.stage] + Swizzled(own_row + lane % 16, slice * 2 + lane / 16),
            fetched[slice]);
      }
    };
    fetch(slot);
#pragma unroll 1
    for (int left = problem_.steps; left-- > 0; ++slot) {
      const u8* stage = memory_.stages[slot.stage];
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

  template <class Transform, class Epilogue, class Prefetch>
  void Consume(int group, bool is_plain, Transform transform, Epilogue epilogue,
               Prefetch prefetch) {
    static_assert(!(Tile::kPromotes && kTakesTurns), "a group's registers hold no more");
    const int first_row = kTakesTurns ? 0 : group * kBlocks<Tile> * 64;
    u8* own = memory_.of_warps[threadIdx.x / 32];
    Barrier& residual = memory_.residual[threadIdx.x / 32];
    u32 boxes_stored = 0;
    for (u32 nth = kTakesTurns ? group : 0; TileNumber(nth) < order_.count;
         nth += kTakesTurns ? 2 : 1) {
      Corner corner = CornerOf(nth);
      corner.row += first_row + threadIdx.x / 32 % 4 * 16;
      Slot slot(nth * problem_.steps);
      Sums<Tile> sums;
      const auto issued = [&](int left) {
        if (left == min(kPrefetchSteps, problem_.steps - 1)) {
          prefetch(problem_, corner);
          if constexpr (Tile::kStagesResidual)
            LoadResidual<Tile>(epilogue.residual, corner, own, residual);
          if constexpr (kIsSplit) PrefetchRow<Tile>(problem_.b_units, problem_, corner);
        }
        if (kTakesTurns && left == 0 && threadIdx.x % 32 == 0) memory_.turn[1 - group].Arrive();
      };
      if constexpr (Tile::kPromotes && !kHasParts) {
        MultiplyInRuns(first_row, is_plain, slot, sums, issued);
        if (kIsSplit && !is_plain) Unscale<Tile>(problem_, corner, sums);
      } else if constexpr (kHasParts) {
        static_assert(kBlocks<Tile> == 1);
        MultiplyParts(first_row, slot, sums[0], issued);
      } else {
        if constexpr (kTakesTurns) memory_.turn[group].Wait((nth + 1) / 2 - 1);
        MultiplyStages(first_row, problem_.steps, slot, sums, issued);
      }
      if constexpr (Tile::kStagesResidual) residual.Wait(kTakesTurns ? nth / 2 : nth);
      TransformFragments<Tile>(problem_, corner, sums, transform);
      if constexpr (Tile::kBoxes > 0) {
        StoreBoxes<Tile>(problem_, corner, sums, own, boxes_stored, epilogue);
      } else if constexpr (requires { epilogue.result; }) {
        StorePairs<Tile>(problem_, corner, sums, epilogue);
      } else {
        Finish<Tile>(problem_, corner, sums, reinterpret_cast<Sum<Tile>*>(own), epilogue);
      }
    }
    if constexpr (Tile::kBoxes > 0) AwaitBoxes<0>();
  }

  const Problem& problem_;
  const TensorMap& low_b_;
  const Order order_;
  Memory& memory_;
  f32 input_limit_ = 0;
};
