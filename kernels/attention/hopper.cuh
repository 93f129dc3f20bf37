// 16-bit attention by TMA and wgmma. Each block stays on its multiprocessor and takes task after
// task: one warp keeps rings of queries, keys and values full, and each group of four warps has 64
// rows. A group weighs one tile of keys while the tensor cores sum the values of the tile before.
//
// `Tile` also has:
//   kStages, kQueryStages  Of the rings.
//   kPanelBytes            Rows are cut into panels of 128 bytes, or fit one of 64.
//   kBoxes                 For each warp.
//   kShares                So many groups have the same 64 rows, and take their key tiles in turn.
//                          Each has its own stages, and the first one joins their results.
//   kIsLight               Two blocks fit a multiprocessor. Its warps store their boxes themselves.
//   Wgmma                  One for queries and keys, and one for weights and values.
#pragma once

#include "attention/softmax.cuh"
#include "common/launch.cuh"
#include "matmul/box_epilogue.cuh"

// The third coordinate of each counts units of 16 bytes, so a head may begin anywhere.
struct AttentionMaps {
  const TensorMap& queries;
  const TensorMap& keys;
  const TensorMap& values;
  const TensorMap& result;
  const TensorMap* biases[2];
};

template <class Tile>
class HopperAttention {
 public:
  template <class Locate, class RangeOf, class Logits>
  static void Run(const AttentionProblem& problem, AttentionMaps maps,
                  typename Tile::Result* result, Locate locate, RangeOf range_of, Logits logits) {
    extern __shared__ __align__(1024) u8 shared[];
    HopperAttention attention(problem, maps, *reinterpret_cast<Memory*>(shared));
    attention.Start();
    AwaitEarlierKernels();
    const int group = __shfl_sync(~0U, threadIdx.x / 128, 0);
    if (group == kGroups) {
      if constexpr (!Tile::kIsLight)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kGroups == 2 ? 40 : 32));
      if (threadIdx.x % 128 < 32) attention.Produce(locate, range_of);
    } else {
      if constexpr (!Tile::kIsLight)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kGroups == 2 ? 232 : 160));
      attention.Consume(group, result, locate, range_of, logits);
    }
  }

 private:
  using Result = typename Tile::Result;
  static constexpr int kShares = Tile::kShares;
  static constexpr int kGroups = Tile::kRows / 64 * kShares;
  static_assert(kShares == 1 || (Tile::kRows == 64 && Tile::kStages == 2 * kShares));
  static constexpr int kPanelBytes = Tile::kPanelBytes;
  static constexpr int kPanel = kPanelBytes / 2;
  static constexpr int kBiasPanel = kStepBytes / 2;
  static constexpr int kKeyPanels = CeilDiv(Tile::kDepth, kPanel);
  static constexpr int kValuePanels = CeilDiv(Tile::kWidth, kPanel);
  // They lie in the ring of the keys.
  static constexpr int kBiasPanels = CeilDiv(Tile::kKeys, kBiasPanel);
  static constexpr int kBiasBytes = Tile::kBiases * kBiasPanels * Tile::kRows * kStepBytes;
  using Values = f32[kValuePanels * kPanel / 2];
  using Weights = u32[Tile::kKeys / 16][4];

  using Share = float4[sizeof(Values) / sizeof(float4) + 1][128];

  struct Memory {
    u8 queries[Tile::kQueryStages][kKeyPanels][Tile::kRows * kPanelBytes];
    u8 keys[Tile::kStages][kKeyPanels][Tile::kKeys * kPanelBytes];
    u8 values[Tile::kStages][kValuePanels][Tile::kKeys * kPanelBytes];
    u8 boxes[4 * kGroups][Tile::kBoxes * kBoxBytes];
    u8 biases[Tile::kStages][kBiasBytes + (kBiasBytes == 0)];
    float4 shares[kShares > 1 ? (kShares - 1) * sizeof(Share) / sizeof(float4) : 1];
    KeyTiles key_tiles[Tile::kQueryStages];
    Ring<Tile::kQueryStages> query_ring;
    Ring<Tile::kStages> key_ring, value_ring;
  };
  static_assert(sizeof(Memory) <= Tile::kSharedBytes);

  HopperAttention(const AttentionProblem& problem, AttentionMaps maps, Memory& memory)
      : problem_(problem), maps_(maps), order_(problem), memory_(memory) {}

  void Start() {
    if (threadIdx.x == 128 * kGroups) {
      PrefetchMap(maps_.queries);
      PrefetchMap(maps_.keys);
      PrefetchMap(maps_.values);
      if constexpr (!Tile::kIsLight) PrefetchMap(maps_.result);
      memory_.query_ring.Init(2, 4 * kGroups);
      memory_.key_ring.Init(Tile::kBiases > 0 ? 2 : 1, 4 * kGroups / kShares);
      memory_.value_ring.Init(1, 4 * kGroups / kShares);
      PublishBarriers();
    }
    __syncthreads();
  }

  template <int kStages, int kPanels, int kBytes>
  static void LoadStage(const TensorMap& map, int row, i64 start, Ring<kStages>& ring,
                        Slot<kStages> slot, u8 (&stages)[kStages][kPanels][kBytes]) {
    ring.empty[slot.stage].Wait(slot.lap - 1);
    if (!ElectOne()) return;
    ring.full[slot.stage].ArriveExpecting(kPanels * kBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      LoadBox(map, panel * kPanel, row, start / 8, stages[slot.stage][panel], ring.full[slot.stage],
              CachePolicy(false));
    }
  }

  // Once their stage is free.
  void LoadBiases(const HeadStarts& starts, int row, int key, u32 stage) {
    if (Tile::kBiases == 0 || !ElectOne()) return;
    Barrier& full = memory_.key_ring.full[stage];
    full.ArriveExpecting(kBiasBytes);
#pragma unroll
    for (int i = 0; i < Tile::kBiases * kBiasPanels; ++i) {
      LoadBox(*maps_.biases[i / kBiasPanels], key + i % kBiasPanels * kBiasPanel, row,
              starts.biases[i / kBiasPanels] / 8,
              memory_.biases[stage] + i * Tile::kRows * kStepBytes, full, CachePolicy(false));
    }
  }

  template <class Locate, class RangeOf>
  void Produce(Locate locate, RangeOf range_of) {
    Slot<Tile::kStages> slot(0);
    for (u32 nth = 0; TaskNumber(nth) < order_.count; ++nth) {
      const Task task = order_[TaskNumber(nth)];
      const HeadStarts starts = StartsOf(task.head, locate);
      const Slot<Tile::kQueryStages> own(nth);
      LoadStage(maps_.queries, task.row, starts.queries, memory_.query_ring, own, memory_.queries);
      const KeyTiles tiles = KeyTilesOf<Tile>(problem_, task, range_of);
      if (ElectOne()) {
        memory_.key_tiles[own.stage] = tiles;
        memory_.query_ring.full[own.stage].Arrive();
      }
      // Keys are needed one tile before values.
      Slot<Tile::kStages> before = slot;
#pragma unroll 1
      for (int tile = 0; tile <= tiles.count; ++tile) {
        const int key = tiles.first_key + tile * Tile::kKeys;
        if (tile < tiles.count) {
          LoadStage(maps_.keys, key, starts.keys, memory_.key_ring, slot, memory_.keys);
          LoadBiases(starts, task.row, key, slot.stage);
          ++slot;
        }
        if (tile == 0) continue;
        LoadStage(maps_.values, key - Tile::kKeys, starts.values, memory_.value_ring, before,
                  memory_.values);
        ++before;
      }
    }
  }

  static void Release(Barrier& empty) {
    if (threadIdx.x % 32 == 0) empty.Arrive();
  }

  void StartScores(u32 queries, Slot<Tile::kStages> slot, f32 (&scores)[Tile::kKeys / 2]) {
    memory_.key_ring.full[slot.stage].Wait(slot.lap);
    const u64 a = Descriptor<kPanelBytes>(queries);
    const u64 b = Descriptor<kPanelBytes>(SharedAddress(memory_.keys[slot.stage]));
    FenceWgmma();
#pragma unroll
    for (int slice = 0; slice < CeilDiv(Tile::kDepth, 16); ++slice) {
      const auto offset = [&](int rows) {
        return (slice / 4 * rows * kStepBytes + slice % 4 * kSliceBytes) / 16;
      };
      Tile::Wgmma(scores, a + offset(Tile::kRows), b + offset(Tile::kKeys), slice > 0);
    }
    CommitWgmma();
  }

  void StartSum(const Weights& weights, Slot<Tile::kStages> slot, Values& values) {
    const u64 b = Descriptor<kPanelBytes>(SharedAddress(memory_.values[slot.stage]),
                                          Tile::kKeys * kPanelBytes);
    Pin(values);
    FenceWgmma();
#pragma unroll
    for (int slice = 0; slice < Tile::kKeys / 16; ++slice)
      Tile::Wgmma(values, weights[slice], b + slice * kPanelBytes, true);
    CommitWgmma();
  }

  // `tiles` are the group's own, and `slot` is that of the first.
  template <class Logits>
  void Attend(int group, u32 query_stage, KeyTiles tiles, Slot<Tile::kStages>& slot,
              RunningSoftmax<Tile>& softmax, Values& values, Logits logits) {
    const u32 queries =
        SharedAddress(memory_.queries[query_stage]) + (kShares > 1 ? 0 : group * 64 * kPanelBytes);
    const u32 warp = kShares > 1 ? threadIdx.x / 32 % 4 : threadIdx.x / 32;
    const auto advance = [&] {
#pragma unroll
      for (int i = 0; i < kShares; ++i) ++slot;
    };
    f32 scores[Tile::kKeys / 2];
    Weights weights;
    const auto weigh = [&](int first_key) {
      Pin(scores);
      if constexpr (Tile::kBiases == 0) Release(memory_.key_ring.empty[slot.stage]);
      softmax.Weigh(scores, first_key, logits, memory_.biases[slot.stage] + warp * 16 * kStepBytes);
      if constexpr (Tile::kBiases > 0) Release(memory_.key_ring.empty[slot.stage]);
    };
    StartScores(queries, slot, scores);
    AwaitWgmma<0>();
    weigh(tiles.first_key);
    NarrowWeights<Tile>(scores, weights);
    memory_.value_ring.full[slot.stage].Wait(slot.lap);
#pragma unroll 1
    for (int tile = 1; tile < tiles.count; ++tile) {
      const Slot<Tile::kStages> before = slot;
      advance();
      StartScores(queries, slot, scores);
      StartSum(weights, before, values);
      AwaitWgmma<1>();
      weigh(tiles.first_key + tile * (kShares * Tile::kKeys));
      Pin(scores);
      // This loop also keeps the assembler from moving the next wait above the softmax.
      memory_.value_ring.full[slot.stage].Wait(slot.lap);
      AwaitWgmma<0>();
      Pin(values);
      Release(memory_.value_ring.empty[before.stage]);
      NarrowWeights<Tile>(scores, weights);
      softmax.Correct(values);
    }
    Release(memory_.query_ring.empty[query_stage]);
    StartSum(weights, slot, values);
    AwaitWgmma<0>();
    Pin(values);
    Release(memory_.value_ring.empty[slot.stage]);
    advance();
  }

  // Says whether the group now has the whole result. `turn` is that of its first tile.
  bool JoinShares(u32 nth, u32 turn, RunningSoftmax<Tile>& softmax, Values& values) {
    const auto meet = [] { asm volatile("bar.sync 1, %0;" ::"n"(128 * kShares) : "memory"); };
    auto* shares = reinterpret_cast<Share*>(memory_.shares);
    if (nth > 0) meet();  // Those of the task before have been read.
    if (turn > 0) softmax.Leave(values, shares[turn - 1]);
    meet();
    if (turn > 0) return false;
#pragma unroll
    for (int other = 0; other < kShares - 1; ++other) softmax.Join(values, shares[other]);
    return true;
  }

  void StoreResult(const Values& values, int warp, int row, Result* result, i64 start,
                   u32& stored) {
    constexpr int kColumns = kStepBytes / sizeof(Result);
#pragma unroll
    for (int left = 0; left < Tile::kWidth; left += kColumns) {
      f32 own[kColumns / 2] = {};
#pragma unroll
      for (int i = 0; i < min(kColumns, kValuePanels * kPanel) / 2; ++i)
        own[i] = values[left / 2 + i];
      if constexpr (Tile::kIsLight) {
        StoreVectors<Result>(
            own, min(kColumns, Tile::kWidth - left), memory_.boxes[warp],
            [&](int down, int across, auto store) {
              if (row + down >= problem_.queries) return;
              store(result + start + i64{row + down} * problem_.result_pitch + left + across);
            });
      } else {
        SendBox<Result>(own, TakeBox<Tile::kBoxes>(memory_.boxes[warp], stored), maps_.result,
                        {int(start / (16 / sizeof(Result))), row, left});
      }
    }
  }

  template <class Locate, class RangeOf, class Logits>
  void Consume(int group, Result* result, Locate locate, RangeOf range_of, Logits logits) {
    Slot<Tile::kStages> slot(kShares > 1 ? group : 0);
    u32 turn = group % kShares;
    u32 stored = 0;
    const int warp = WarpNumber();
    for (u32 nth = 0; TaskNumber(nth) < order_.count; ++nth) {
      Task task = order_[TaskNumber(nth)];
      task.row += (kShares > 1 ? warp % 4 : warp) * 16;
      RunningSoftmax<Tile> softmax(problem_, task, range_of);
      const Slot<Tile::kQueryStages> own(nth);
      memory_.query_ring.full[own.stage].Wait(own.lap);
      KeyTiles tiles = memory_.key_tiles[own.stage];
      tiles.count = __shfl_sync(~0U, tiles.count, 0);
      const u32 own_turn = turn;
      turn = (turn + (kShares - 1) * tiles.count) % kShares;
      tiles = {tiles.first_key + int(own_turn) * Tile::kKeys,
               CeilDiv(tiles.count - int(own_turn), kShares)};
      Values values = {};
      if (tiles.count > 0) {
        Attend(group, own.stage, tiles, slot, softmax, values, logits);
      } else {
        Release(memory_.query_ring.empty[own.stage]);
      }
      if constexpr (kShares > 1) {
        if (!JoinShares(nth, own_turn, softmax, values)) continue;
      }
      const auto column_of = [](int i) { return ColumnOfSum(i); };
      if (!softmax.Normalize(values, column_of)) continue;
      StoreResult(values, warp, task.row, result, StartsOf(task.head, locate).result, stored);
    }
    AwaitBoxes<0>();
  }

  const AttentionProblem& problem_;
  const AttentionMaps maps_;
  const TaskOrder<Tile> order_;
  Memory& memory_;
};
