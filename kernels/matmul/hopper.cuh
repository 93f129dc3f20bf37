// A matmul by TMA and wgmma. Each block stays on its multiprocessor and takes tile after tile: one
// thread keeps a ring of stages full, and up to three groups of four warps multiply.
//
// `Tile` also has:
//   kPairing   Which tiles the two blocks of a cluster take. They load their common operand once.
//   kRowsOfA   Those that are loaded. A few rows need no whole tile of zeros.
//   kStreamsA, kStreamsB  No later tile reads the same part of that operand.
//   kTurns     So many groups take tiles in turn, so that one's loop hides the others' epilogues.
//   kIsLight   Two blocks fit a multiprocessor, so one can start beside the kernel before it.
//   kHasWeights  No earlier kernel writes or chooses B.
//   kKeepsB    Every lap of the ring would load the same B, as a block's tiles share their columns.
//   kPromotes  The sums move to other registers every few steps.
//   kBoxes     See box_epilogue.cuh.
//   kHasDepth  A's windows have three axes.
//   kClearsSpareRows  The epilogue watches the size of what it computes, also beyond the result.
//   Wgmma      The instruction for 64 rows of the tile.
#pragma once

#include "common/launch.cuh"
#include "matmul/box_epilogue.cuh"
#include "matmul/chain_boxes.cuh"
#include "matmul/main_loops.cuh"
#include "matmul/slices.cuh"

struct OperandMaps {
  const TensorMap& a;
  const TensorMap& b;
};

// Generated code that finds or computes the operands. Each that is not needed is an int.
template <class Window, class Prologue, class PlaceOfA, class PlaceOfB, class Norm, class Chain>
struct OperandCode {
  Window window;      // (row, k) says where A's rows lie in an image, if they are its windows.
  Prologue prologue;  // See ComputedA.
  // (matrix, give) calls give(its first element), where matrices are not evenly spaced. The third
  // coordinate of such a map counts units of 16 bytes.
  PlaceOfA place_of_a;
  PlaceOfB place_of_b;
  Norm norm;    // A RowNorm.
  Chain chain;  // ChainMaps.
};
template <class... Code>
OperandCode(Code...) -> OperandCode<Code...>;

template <class Tile, bool = kHasInputRing<Tile>>
struct GemmStages {
  u8 stages[Tile::kStages][kStageBytes<Tile>];
};
template <class Tile>
struct GemmStages<Tile, true> {
  u8 stages[Tile::kStages][kStageBytes<Tile>];
  u8 patches[Tile::kPatchStages][Tile::kPatchBytes];
};

template <class Tile>
class HopperGemm {
 public:
  // `plain` describes the fp32 operands that halves came from. With tf32 parts, its `b` describes
  // B's low parts, and with an inner matmul that one's weights.
  template <class Transform, class Epilogue, class Prefetch, class Code>
  static void Run(const Problem& whole, OperandMaps maps, OperandMaps plain, Transform transform,
                  Epilogue epilogue, Prefetch prefetch, Code code) {
    extern __shared__ __align__(1024) u8 shared[];
    const Problem problem = OwnSlice<Tile>(whole);
    HopperGemm gemm(problem, plain.b, *reinterpret_cast<Memory*>(shared));
    const int warp = WarpNumber();
    if (warp == kProducer && ElectOne()) {
      PrefetchMap(maps.a);
      PrefetchMap(maps.b);
      if constexpr (kHasParts || kIsChained) PrefetchMap(plain.b);
      if constexpr (Tile::kBoxes > 0) PrefetchMap(epilogue.map);
    }
    gemm.InitBarriers();
    if (Tile::kHasWeights && warp == kProducer && ElectOne()) gemm.FetchWeights(maps.b, code);
    __syncwarp();
    if constexpr (Tile::kHasWeights) gemm.LoadInputLimit();
    AwaitEarlierKernels();
    if constexpr (!Tile::kHasWeights) gemm.LoadInputLimit();
    const bool is_plain = NeedsPlainFp32<Tile>(problem);
    if (warp >= kProducer) {
      if constexpr (!Tile::kIsLight) YieldRegisters<kConsumers>();
      if (warp == kProducer && ElectOne()) gemm.Produce(is_plain ? plain : maps, is_plain, code);
      __syncwarp();
      // A block must outlive its partner's arrivals on its barriers.
      if constexpr (kSharers<Tile> > 1) SyncCluster();
    } else {
      if constexpr (!Tile::kIsLight) ClaimRegisters<kConsumers>();
      gemm.Consume(warp, is_plain, code, transform, epilogue, prefetch);
      if constexpr (kSharers<Tile> > 1) SyncCluster();
    }
  }

 private:
  static constexpr bool kStacked = Tile::kPairing == Pairing::kStacked;
  static constexpr bool kSideBySide = Tile::kPairing == Pairing::kSideBySide;
  static constexpr int kCluster = kSharers<Tile> * Tile::kSlices;
  static constexpr bool kIsChained = kInnerSteps<Tile> > 0;
  static constexpr bool kTakesTurns = Tile::kTurns > 1;
  static constexpr int kConsumers = Tile::kTurns * Tile::kGroups;
  static constexpr int kProducer = 4 * kConsumers;  // Its warp.
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;
  static constexpr bool kHasParts = Tile::kOperands == Operands::kTf32Parts;
  static constexpr int kStepElements = kStepBytes / ElementBytes(Tile::kOperands);
  // Their weights are loaded before the earlier kernels end. Only those say whether a split
  // matmul's halves will do.
  static constexpr int kEarlySteps = Tile::kHasWeights && !kIsSplit ? Tile::kStages : 0;
  static constexpr int kPrefetchSteps = 6;
  using Order = TileOrder<Tile::kRows*(kStacked ? 2 : 1), Tile::kColumns*(kSideBySide ? 2 : 1),
                          Tile::kKeepsB>;
  using Slot = ::Slot<Tile::kStages>;

  static constexpr int kChainBarriers = [] {
    if constexpr (kHasChainBoxes<Tile>) return Tile::kChainBoxes;
    return 0;
  }();

  struct Memory : GemmStages<Tile>, ChainMemory<Tile, 4 * kConsumers> {
    u8 of_warps[4 * kConsumers][Tile::kBoxes > 0 ? Tile::kBoxes* kBoxBytes : kPieceBytes];
    SliceSums<Tile> slices;
    Ring<Tile::kStages> ring;
    Ring<Tile::kPatchStages> patch_ring;
    Barrier turn[Tile::kTurns], residual[4 * kConsumers];
    Barrier chain_loaded[kChainBarriers > 0 ? 4 * kConsumers : 1]
                        [kChainBarriers > 0 ? kChainBarriers : 1];
  };
  static_assert(sizeof(Memory) <= Tile::kSharedBytes);

  HopperGemm(const Problem& problem, const TensorMap& low_b, Memory& memory)
      : problem_(problem), low_b_(low_b), order_(problem), memory_(memory) {}

  void InitBarriers() {
    if (threadIdx.x == 0) {
      memory_.ring.Init(1, 4 * Tile::kGroups * kSharers<Tile>);
      if constexpr (kHasInputRing<Tile>) memory_.patch_ring.Init(1, 4 * Tile::kGroups);
      memory_.slices.Init();
      for (Barrier& barrier : memory_.turn) barrier.Init(4);
      if constexpr (Tile::kStagesResidual) {
        for (Barrier& barrier : memory_.residual) barrier.Init(1);
      }
      if constexpr (kHasChainBoxes<Tile>) {
        for (auto& of_warp : memory_.chain_loaded) {
          for (Barrier& barrier : of_warp) barrier.Init(1);
        }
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

  PatchRing<Tile> patches() const { return {memory_.patches, memory_.patch_ring}; }

  // The third coordinate in an operand's map.
  template <class Place>
  static int Locate(int matrix, Place place) {
    if constexpr (!kIsSame<Place, int>)
      place(matrix, [&](i64 first) { matrix = first / (16 / ElementBytes(Tile::kOperands)); });
    return matrix;
  }

  int AlongK(int step, int step_elements) const {
    step += problem_.first_step;
    if constexpr (kHasPatches<Tile>) return PatchShape<Tile>::AlongK(step);
    return step * step_elements;
  }

  // Also says how many bytes the stage waits for.
  void LoadB(const TensorMap& map, int matrix, int column, int step, int k, u32 stage) {
    Barrier& full = memory_.ring.full[stage];
    full.ArriveExpecting((Tile::kRowsOfA + kRowsOfB<Tile>)*kStepBytes);
    if (kStacked && step % kCluster != Rank()) return;
#pragma unroll
    for (int inner = 0; inner < kInnerSteps<Tile>; ++inner) {
      LoadBox(low_b_, inner * kStepElements, k, 0, memory_.stages[stage] + inner * 64 * kStepBytes,
              full, CachePolicy(Tile::kStreamsB), kStacked);
    }
#pragma unroll
    for (int first = 0; first < kRowsOfB<Tile>; first += Tile::kColumns) {
      LoadBox(first == 0 ? map : low_b_, k, column, matrix,
              memory_.stages[stage] + (kStagedRows<Tile> + first) * kStepBytes, full,
              CachePolicy(Tile::kStreamsB), kStacked);
    }
  }

  template <class Code>
  void FetchWeights(const TensorMap& map, Code code) {
    constexpr int kMostSteps = (96 << 10) / (Tile::kColumns * kStepBytes);
    const Corner corner = CornerOf(0);
    const int matrix = Locate(problem_.MatrixOfB(corner.batch), code.place_of_b);
#pragma unroll 1
    for (int step = 0; step < problem_.steps; ++step) {
      const int k = AlongK(step, kStepElements);
      if (step < kEarlySteps) {
        LoadB(map, matrix, corner.column, step, k, step);
      } else if (Tile::kIsLight && step < kMostSteps) {
        PrefetchBox(map, k, corner.column, matrix);
        if constexpr (kHasParts) PrefetchBox(low_b_, k, corner.column, matrix);
      } else {
        break;
      }
    }
  }

  template <class Code>
  void Produce(OperandMaps maps, bool is_plain, Code code) {
    const int step_elements = is_plain ? kStepBytes / 4 : kStepElements;
    Slot slot(0);
    for (u32 nth = 0; TileNumber(nth) < order_.count; ++nth) {
      const Corner corner = CornerOf(nth);
      const int matrix_of_a = Locate(problem_.a_has_batch ? corner.batch : 0, code.place_of_a);
      const int matrix_of_b = Locate(problem_.MatrixOfB(corner.batch), code.place_of_b);
      if constexpr (kIsChained) patches().LoadRows(maps.a, nth, corner);
      for (int step = 0; step < problem_.steps; ++step, ++slot) {
        const int k = AlongK(step, step_elements);
        if constexpr (kHasPatches<Tile>) {
          constexpr int kTaps = PatchShape<Tile>::kTaps;
          if (step % kTaps == 0) patches().Load(maps.a, problem_, nth, corner, step);
          if (Tile::kKeepsB && nth > 0) continue;
        }
        if (nth > 0 || step >= kEarlySteps) {
          memory_.ring.empty[slot.stage].Wait(slot.lap - 1);
          if (Tile::kKeepsB && slot.lap > 0) {
            memory_.ring.full[slot.stage].ArriveExpecting(Tile::kRowsOfA * kStepBytes);
          } else {
            LoadB(maps.b, matrix_of_b, corner.column, step, k, slot.stage);
          }
        }
        if (kHasInputRing<Tile> || (kSideBySide && step % kCluster != Rank())) continue;
        Barrier& full = memory_.ring.full[slot.stage];
        u8* stage = memory_.stages[slot.stage];
        if constexpr (!kIsSame<decltype(code.window), int>) {
          // With split-K, the batch holds the slices.
          const int before = corner.batch * problem_.steps * kStepElements;
          const auto [channel, shift] = OriginOfPart<Tile>(corner);
          WindowCorner at = code.window(corner.row, before + k);
          at.channel += channel;
          at.tap_w += shift.width;
          at.tap_h += shift.height;
          at.tap_d += shift.depth;
          LoadWindows<Tile::kHasDepth>(maps.a, at, stage, full, kSideBySide);
        } else {
          LoadBox(maps.a, k, corner.row, matrix_of_a, stage, full, CachePolicy(Tile::kStreamsA),
                  kSideBySide);
        }
      }
    }
  }

  auto ChainBoxesOf(int warp, auto maps) const {
    if constexpr (kHasChainBoxes<Tile>) {
      const auto corner_of = [this, warp](u32 nth) {
        Corner corner = CornerOf(nth);
        corner.row = TileNumber(nth) < order_.count ? corner.row + warp * 16 : -1;
        return corner;
      };
      return ChainBoxes<Tile, decltype(corner_of)>(problem_, maps, memory_.chain_boxes[warp],
                                                   memory_.chain_loaded[warp], corner_of);
    } else {
      return NoChainBoxes{};
    }
  }

  template <class Code, class Transform, class Epilogue, class Prefetch>
  void Consume(int warp, bool is_plain, Code code, Transform transform, Epilogue epilogue,
               Prefetch prefetch) {
    static_assert(!(Tile::kPromotes && kTakesTurns), "a group's registers hold no more");
    const int group = warp / 4;
    const int first_row = kTakesTurns ? 0 : group * kBlocks<Tile> * 64;
    u8* own = memory_.of_warps[warp];
    Barrier& residual = memory_.residual[warp];
    MainLoops<Tile> loops{problem_, memory_.stages, memory_.ring, input_limit_};
    u32 boxes_stored = 0;
    auto chain_boxes = ChainBoxesOf(warp, code.chain);
    for (u32 nth = kTakesTurns ? group : 0; TileNumber(nth) < order_.count; nth += Tile::kTurns) {
      Corner corner = CornerOf(nth);
      corner.row += first_row + warp % 4 * 16;
      Slot slot(nth * problem_.steps);
      Sums<Tile> sums;
      const auto issued = [&](int left) {
        if (left == min(kPrefetchSteps, problem_.steps - 1)) {
          prefetch(problem_, corner);
          if constexpr (Tile::kStagesResidual)
            LoadResidual<Tile>(epilogue.residual, corner, own, residual);
          if constexpr (kIsSplit) PrefetchRow<Tile>(problem_.b_units, problem_, corner);
        }
        if (kTakesTurns && left == 0 && threadIdx.x % 32 == 0)
          memory_.turn[(group + 1) % Tile::kTurns].Arrive();
      };
      if constexpr (kHasPatches<Tile>) prefetch(problem_, corner);
      RowMoments<Tile> moments;
      if constexpr (kHasRunSums<Tile>) moments.AddRuns(problem_, corner, code.norm);
      if constexpr (kTakesTurns)
        memory_.turn[group].Wait((nth + Tile::kTurns - 1) / Tile::kTurns - 1);
      if constexpr (Tile::kPromotes && !kHasParts) {
        loops.MultiplyInRuns(first_row, is_plain, slot, sums, issued);
        if (kIsSplit && !is_plain) Unscale<Tile>(problem_, corner, sums);
      } else if constexpr (kHasParts) {
        static_assert(kBlocks<Tile> == 1);
        loops.MultiplyParts(first_row, slot, sums[0], issued);
      } else if constexpr (kHasPatches<Tile>) {
        loops.MultiplyPatches(first_row, nth, patches(), sums, issued);
      } else if constexpr (kIsChained) {
        static_assert(kBlocks<Tile> == 1);
        loops.MultiplyChained(first_row, corner, nth, patches(), sums[0], code, chain_boxes,
                              issued);
      } else if constexpr (!kIsSame<decltype(code.norm), int>) {
        loops.MultiplyStages(
            first_row, problem_.steps, slot, sums,
            [&](int left) {
              issued(left);
              if constexpr (!kHasRunSums<Tile>)
                moments.AddStage(memory_.stages[slot.stage], first_row + warp % 4 * 16);
            },
            [&] { moments.FindScales(problem_, corner, code.norm); });
        moments.Standardize(problem_, corner, code.norm, sums);
      } else if constexpr (!kIsSame<decltype(code.prologue), int>) {
        static_assert(kBlocks<Tile> == 1);
        loops.MultiplyComputed(first_row, corner, slot, sums[0], code.prologue, issued);
      } else {
        loops.MultiplyStages(first_row, problem_.steps, slot, sums, issued);
      }
      if (!memory_.slices.Join(warp, sums)) break;
      if constexpr (Tile::kStagesResidual) residual.Wait(nth / Tile::kTurns);
      if constexpr (Tile::kClearsSpareRows) ClearSpareRows<Tile>(problem_, corner, sums);
      TransformFragments<Tile>(problem_, corner, sums, transform);
      if constexpr (requires { epilogue.compute; }) {
        StoreBoxes<Tile>(problem_, corner, sums, own, boxes_stored, epilogue);
      } else {
        Finish<Tile>(problem_, corner, sums, reinterpret_cast<Sum<Tile>*>(own), epilogue);
      }
    }
    if constexpr (Tile::kBoxes > 0 || kHasChainBoxes<Tile>) AwaitBoxes<0>();
  }

  const Problem& problem_;
  const TensorMap& low_b_;
  const Order order_;
  Memory& memory_;
  f32 input_limit_ = 0;
};
