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
//   kTakesTurns            The groups start their multiplications in a fixed order.
//   kAwaitsSum             A tile's exponentials wait for the sum of the tile before, so that they
//                          can hide its correction.
//   kStrips                So many blocks have the same task, and each sums kOwnWidth of the
//                          values' columns.
//   kOwnDepth              If that is less than kDepth, each block of a pair multiplies so much of
//                          it. Their scores pass through the boxes.
//   Wgmma                  One for queries and keys, and one for weights and values.
#pragma once

#include "attention/score_exchange.cuh"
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
    // The assembler would find the address anew at each use, which is slow.
    const u32 address = Uniform(SharedAddress(shared));
    HopperAttention attention(problem, maps,
                              *static_cast<Memory*>(__cvta_shared_to_generic(address)));
    attention.Start();
    AwaitEarlierKernels();
    const int group = Uniform(threadIdx.x / 128);
    if (group == kGroups) {
      if constexpr (!Tile::kIsLight) YieldRegisters<kGroups>();
      if (threadIdx.x % 128 < 32) attention.Produce(locate, range_of);
    } else {
      if constexpr (!Tile::kIsLight) ClaimRegisters<kGroups>();
      attention.Consume(group, result, range_of, logits);
    }
  }

 private:
  using Result = typename Tile::Result;
  static constexpr int kShares = Tile::kShares;
  static constexpr int kGroups = Tile::kRows / 64 * kShares;
  static_assert(kShares == 1 || (kShares == 2 && Tile::kRows == 64 && Tile::kStages == 4));
  static constexpr bool kMayBeEmpty = Tile::kHasMasks || Tile::kMaySplit || kShares > 1;
  // A group may have hidden keys only, and needs a visible one's score to see that masks hold.
  static constexpr bool kLendsTops = kShares > 1 && Tile::kHasMasks;
  static constexpr bool kSplitsDepth = Tile::kOwnDepth < Tile::kDepth;
  static_assert(Tile::kStrips == 1 || (kShares == 1 && !Tile::kIsLight));
  static constexpr int kResultUnit = 16 / sizeof(Result);
  static constexpr int kPanelBytes = Tile::kPanelBytes;
  static constexpr int kPanel = kPanelBytes / 2;
  static constexpr int kBiasPanel = kStepBytes / 2;
  static constexpr int kKeyPanels = CeilDiv(Tile::kOwnDepth, kPanel);
  static constexpr int kValuePanels = CeilDiv(Tile::kOwnWidth, kPanel);
  // They lie in the ring of the keys.
  static constexpr int kBiasPanels = CeilDiv(Tile::kKeys, kBiasPanel);
  static constexpr int kBiasBytes = Tile::kBiases * kBiasPanels * Tile::kRows * kStepBytes;
  using Values = f32[kValuePanels * kPanel / 2];
  using Softmax = RunningSoftmax<Tile>;
  using Scores = f32[Tile::kKeys / 2];
  using Weights = u32[Tile::kKeys / 16][4];
  using Exchange = ScoreExchange<Tile::kKeys / 2>;
  static_assert(!kSplitsDepth || sizeof(typename Exchange::Outbox) <= Tile::kBoxes * kBoxBytes);

  using Share = float4[sizeof(Values) / sizeof(float4) + 1][128];

  // What the producer has found out about a task. Few warps cannot hide the time that this takes.
  struct alignas(16) Brief {
    Task task;
    KeyTiles tiles;
    int result;  // In 16 bytes.
    // Their sign bits say whether a range is plain, and whether it is trusted.
    int2 ranges[Tile::kHasMasks ? Tile::kRows : 1];
  };

  struct Memory {
    u8 queries[Tile::kQueryStages][kKeyPanels][Tile::kRows * kPanelBytes];
    u8 keys[Tile::kStages][kKeyPanels][Tile::kKeys * kPanelBytes];
    u8 values[Tile::kStages][kValuePanels][Tile::kKeys * kPanelBytes];
    u8 boxes[4 * kGroups][Tile::kBoxes * kBoxBytes];
    u8 biases[Tile::kStages][kBiasBytes + (kBiasBytes == 0)];
    float4 shares[kShares > 1 ? (kShares - 1) * sizeof(Share) / sizeof(float4) : 1];
    float2 first_tops[kLendsTops ? 128 : 1];
    Brief briefs[Tile::kQueryStages];
    Ring<Tile::kQueryStages> query_ring;
    Ring<Tile::kStages> key_ring, value_ring;
    typename Exchange::Barriers exchanges[kSplitsDepth ? 4 * kGroups : 1];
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
      if constexpr (kSplitsDepth) {
        for (auto& barriers : memory_.exchanges) barriers.Init();
      }
      PublishBarriers();
    }
    __syncthreads();
    if constexpr (kSplitsDepth) SyncCluster();
  }

  static u32 OwnTask(u32 nth) { return TaskNumber<Tile::kStrips>(nth); }
  static int FirstOfDepth() { return kSplitsDepth ? blockIdx.x % 2 * Tile::kOwnDepth : 0; }
  static int FirstColumn() { return blockIdx.x % Tile::kStrips * Tile::kOwnWidth; }

  template <int kStages, int kPanels, int kBytes>
  static void LoadStage(const TensorMap& map, int row, int left, i64 start, Ring<kStages>& ring,
                        Slot<kStages> slot, u8 (&stages)[kStages][kPanels][kBytes]) {
    ring.empty[slot.stage].Wait(slot.lap - 1);
    if (!ElectOne()) return;
    ring.full[slot.stage].ArriveExpecting(kPanels * kBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      LoadBox(map, left + panel * kPanel, row, start / 8, stages[slot.stage][panel],
              ring.full[slot.stage], CachePolicy(false));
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

  template <class RangeOf>
  void WriteBrief(u32 stage, Task task, KeyTiles tiles, i64 result, RangeOf range_of) {
    Brief& brief = memory_.briefs[stage];
    if constexpr (Tile::kHasMasks) {
      KeyRange ranges[Tile::kRows / 32];
#pragma unroll
      for (int i = 0; i < Tile::kRows / 32; ++i) {
        const int row = min(task.row + i * 32 + int(threadIdx.x % 32), problem_.queries - 1);
        ranges[i] = KeyRangeOfRow(task.head, row, range_of);
      }
#pragma unroll
      for (int i = 0; i < Tile::kRows / 32; ++i) {
        const auto [begin, end, is_plain, is_trusted] = ranges[i];
        brief.ranges[i * 32 + threadIdx.x % 32] = {begin | is_plain << 31, end | is_trusted << 31};
      }
      __syncwarp();
    }
    if (!ElectOne()) return;
    brief.task = task;
    brief.tiles = tiles;
    brief.result = result / kResultUnit;
    memory_.query_ring.full[stage].Arrive();
  }

  template <class Locate, class RangeOf>
  void Produce(Locate locate, RangeOf range_of) {
    Slot<Tile::kStages> slot(0);
    for (u32 nth = 0; OwnTask(nth) < order_.count; ++nth) {
      const Task task = order_[OwnTask(nth)];
      const HeadStarts starts = StartsOf(task.head, locate);
      const Slot<Tile::kQueryStages> own(nth);
      LoadStage(maps_.queries, task.row, FirstOfDepth(), starts.queries, memory_.query_ring, own,
                memory_.queries);
      const KeyTiles tiles = KeyTilesOf<Tile>(problem_, task, range_of);
      // Keys are needed one tile before values.
      Slot<Tile::kStages> before = slot;
#pragma unroll 1
      for (int tile = 0; tile <= tiles.count; ++tile) {
        const int key = tiles.first_key + tile * Tile::kKeys;
        if (tile < tiles.count) {
          LoadStage(maps_.keys, key, FirstOfDepth(), starts.keys, memory_.key_ring, slot,
                    memory_.keys);
          LoadBiases(starts, task.row, key, slot.stage);
          ++slot;
        }
        if (tile == 0) {
          WriteBrief(own.stage, task, tiles, starts.result, range_of);
          continue;
        }
        LoadStage(maps_.values, key - Tile::kKeys, FirstColumn(), starts.values, memory_.value_ring,
                  before, memory_.values);
        ++before;
      }
    }
  }

  static void Release(Barrier& empty) {
    if (ElectOne()) empty.Arrive();
  }

  // Sums of 32 bits are quicker than those of whole descriptors.
  static u64 Operand(const void* first, u32 units, u32 panel_bytes = 16) {
    // In a cluster, its upper bits name the block.
    const u32 address = kSplitsDepth ? SharedAddress(first) % (1 << 18) : SharedAddress(first);
    return Descriptor<kPanelBytes>(0, 0) | address / 16 + (panel_bytes << 12) + units;
  }

  void StartScores(const u8* queries, u32 stage, Scores& scores) const {
    FenceWgmma();
#pragma unroll
    for (int slice = 0; slice < CeilDiv(Tile::kOwnDepth, 16); ++slice) {
      const auto offset = [&](int rows) {
        return (slice / 4 * rows * kStepBytes + slice % 4 * kSliceBytes) / 16;
      };
      Tile::Wgmma(
          scores, Operand(queries, offset(Tile::kRows)),
          Operand(memory_.keys, stage * (sizeof(memory_.keys[0]) / 16) + offset(Tile::kKeys)),
          slice > 0);
    }
    CommitWgmma();
  }

  void StartSum(const Weights& weights, u32 stage, Values& values) const {
    Pin(values);
    FenceWgmma();
#pragma unroll
    for (int slice = 0; slice < Tile::kKeys / 16; ++slice) {
      const u32 units = stage * (sizeof(memory_.values[0]) / 16) + slice * kPanelBytes;
      Tile::Wgmma(values, weights[slice], Operand(memory_.values, units, Tile::kKeys * kPanelBytes),
                  true);
    }
    CommitWgmma();
  }

  // A warp's part in a task.
  struct Assignment {
    Softmax softmax;
    KeyTiles tiles;  // The group's own.
    u32 turn, next_turn;
    bool is_shared;
    const u8* queries;
    int result;
  };

  bool Exchanges(const Assignment& own) const {
    return kSplitsDepth && own.softmax.task().row < problem_.queries;
  }

  // Beyond the last task it has no tiles.
  template <class RangeOf>
  Assignment Assign(u32 nth, u32 turn, RangeOf range_of) {
    const bool exists = OwnTask(nth) < order_.count;
    const Slot<Tile::kQueryStages> own(exists ? nth : nth - 1);
    if (exists) memory_.query_ring.full[own.stage].Wait(own.lap);
    const Brief& brief = memory_.briefs[own.stage];
    const int warp = kShares > 1 ? warp_ % 4 : warp_;
    const Task task = {Uniform(brief.task.head), Uniform(brief.task.row), Uniform(brief.task.part)};
    const auto briefed = [&](int head, int row, auto give) {
      if constexpr (Tile::kHasMasks) {
        const auto [begin, end] = brief.ranges[row - task.row];
        give(begin & 0x7fffffff, end & 0x7fffffff, begin < 0, end < 0);
      } else {
        range_of(head, row, give);
      }
    };
    const int first_key = Uniform(brief.tiles.first_key);
    const int count = exists ? Uniform(brief.tiles.count) : 0;
    return {Softmax(problem_, {task.head, task.row + warp * 16, task.part}, briefed),
            {first_key + int(turn) * Tile::kKeys, CeilDiv(count - int(turn), kShares)},
            turn,
            (turn + (kShares - 1) * count) % kShares,
            count > 1,
            memory_.queries[own.stage][0] + warp / 4 * 64 * kPanelBytes,
            Uniform(brief.result)};
  }

  // The groups multiply in turn, so that one's softmax falls between another's.
  void InTurn(auto multiply) {
    const int group = warp_ / 4;
    if (Tile::kTakesTurns) SyncThreadsOf(2 + group, 256);
    multiply();
    if (Tile::kTakesTurns) PassTurn(group);
  }
  static void PassTurn(int group) { ArriveAt(2 + (group + 1) % kGroups, 256); }

  // `slot` is that of the first tile, which has its scores. The last one's weights are left to sum.
  template <class Logits>
  void Attend(Assignment& own, Slot<Tile::kStages>& slot, Scores& scores, Weights& weights,
              Values& values, Logits logits) {
    const bool exchanges = Exchanges(own);
    const auto find_tops = [&](int first_key) {
      const u8* biases =
          memory_.biases[slot.stage] + (kShares > 1 ? warp_ % 4 : warp_) * 16 * kStepBytes;
      Pin(scores);
      if constexpr (Tile::kBiases == 0) Release(memory_.key_ring.empty[slot.stage]);
      if (exchanges) exchange_.Sum(scores);
      const bool has_weights = own.softmax.FindTops(scores, first_key, logits, biases);
      if constexpr (Tile::kBiases > 0) Release(memory_.key_ring.empty[slot.stage]);
      return has_weights;
    };
    float2& first_tops = memory_.first_tops[kLendsTops ? threadIdx.x % 128 : 0];
    if (kLendsTops && own.turn > 0) {
      SyncThreadsOf(2, 128 * kShares);
      own.softmax.StartFrom(first_tops);
    }
    if (exchanges) {
      AwaitBoxes<0>();
      __syncwarp();
    }
    const bool starts_with_weights = find_tops(own.tiles.first_key);
    if (kLendsTops && own.turn == 0 && own.is_shared) {
      first_tops = own.softmax.tops();
      ArriveAt(2, 128 * kShares);
    }
    if (starts_with_weights) {
      own.softmax.Raise(scores);
      NarrowWeights<Tile>(scores, weights);
    } else {
      NarrowWeights<Tile>({}, weights);
    }
    memory_.value_ring.full[slot.stage].Wait(slot.lap);
#pragma unroll 1
    for (int tile = 1; tile < own.tiles.count; ++tile) {
      const u32 before = slot.stage;
      Advance(slot);
      if (exchanges) exchange_.FreeTwin();
      memory_.key_ring.full[slot.stage].Wait(slot.lap);
      InTurn([&] {
        StartScores(own.queries, slot.stage, scores);
        StartSum(weights, before, values);
      });
      AwaitWgmma<1>();
      const bool has_weights = find_tops(own.tiles.first_key + tile * (kShares * Tile::kKeys));
      if (!Tile::kAwaitsSum && has_weights) own.softmax.Raise(scores);
      Pin(scores);
      // This loop also keeps the assembler from moving the next wait above the softmax.
      memory_.value_ring.full[slot.stage].Wait(slot.lap);
      AwaitWgmma<0>();
      Pin(values);
      Release(memory_.value_ring.empty[before]);
      if (has_weights) {
        if (Tile::kAwaitsSum) own.softmax.Raise(scores);
        NarrowWeights<Tile>(scores, weights);
        own.softmax.Correct(values);
      } else {
        NarrowWeights<Tile>({}, weights);
      }
    }
  }

  static void Advance(Slot<Tile::kStages>& slot) {
#pragma unroll
    for (int i = 0; i < kShares; ++i) ++slot;
  }

  // Says whether the group now has the whole result. `turn` is that of its first tile.
  bool JoinShares(u32 nth, u32 turn, Softmax& softmax, Values& values) {
    const auto meet = [] { SyncThreadsOf(1, 128 * kShares); };
    auto* shares = reinterpret_cast<Share*>(memory_.shares);
    if (nth > 0) meet();  // Those of the task before have been read.
    if (turn > 0) softmax.Leave(values, shares[turn - 1]);
    meet();
    if (turn > 0) return false;
#pragma unroll
    for (int other = 0; other < kShares - 1; ++other) softmax.Join(values, shares[other]);
    return true;
  }

  void StoreResult(const Values& values, int warp, int row, Result* result, int start,
                   u32& stored) {
    constexpr int kColumns = kStepBytes / sizeof(Result);
#pragma unroll
    for (int left = 0; left < Tile::kOwnWidth; left += kColumns) {
      f32 own[kColumns / 2] = {};
#pragma unroll
      for (int i = 0; i < min(kColumns, kValuePanels * kPanel) / 2; ++i)
        own[i] = values[left / 2 + i];
      if constexpr (Tile::kIsLight) {
        StoreVectors<Result>(own, min(kColumns, Tile::kWidth - left), memory_.boxes[warp],
                             [&](int down, int across, auto store) {
                               if (row + down >= problem_.queries) return;
                               store(result + i64{start} * kResultUnit +
                                     i64{row + down} * problem_.result_pitch + left + across);
                             });
      } else {
        SendBox<Result>(own, TakeBox<Tile::kBoxes>(memory_.boxes[warp], stored), maps_.result,
                        {start, row, FirstColumn() + left});
      }
    }
  }

  // A task's first scores are computed while the task before it stores its result. That is so even
  // if it has no tile: with a wgmma on only one path, the assembler would run them all one by one.
  template <class RangeOf, class Logits>
  void Consume(int group, Result* result, RangeOf range_of, Logits logits) {
    Slot<Tile::kStages> slot(kShares > 1 ? group : 0);
    u32 stored = 0;
    Scores scores;
    Assignment next = Assign(0, group % kShares, range_of);
    const auto start_next = [&] {
      if (next.tiles.count > 0) memory_.key_ring.full[slot.stage].Wait(slot.lap);
      InTurn([&] { StartScores(next.queries, slot.stage, scores); });
    };
    if (Tile::kTakesTurns && group == kGroups - 1) PassTurn(group);
    start_next();
    AwaitWgmma<0>();
    Pin(scores);
#pragma unroll 1
    for (u32 nth = 0; OwnTask(nth) < order_.count; ++nth) {
      Assignment own = next;
      Values values = {};
      const auto assign_next = [&] {
        Release(memory_.query_ring.empty[nth % Tile::kQueryStages]);
        next = Assign(nth + 1, own.next_turn, range_of);
      };
      if (!kMayBeEmpty || own.tiles.count > 0) {
        Weights weights;
        Attend(own, slot, scores, weights, values, logits);
        StartSum(weights, slot.stage, values);
        if (Exchanges(own)) exchange_.FreeTwin();
        assign_next();
        AwaitWgmma<0>();
        Pin(values);
        Release(memory_.value_ring.empty[slot.stage]);
        Advance(slot);
      } else {
        assign_next();
      }
      start_next();
      if constexpr (kSplitsDepth) exchange_.AwaitFree();
      const auto column_of = [](int i) { return FirstColumn() + ColumnOfSum(i); };
      if ((kShares == 1 || JoinShares(nth, own.turn, own.softmax, values)) &&
          own.softmax.Normalize(values, column_of))
        StoreResult(values, warp_, own.softmax.task().row, result, own.result, stored);
      AwaitWgmma<0>();
      Pin(scores);
    }
    AwaitBoxes<0>();
  }

  const AttentionProblem& problem_;
  const AttentionMaps maps_;
  const TaskOrder<Tile> order_;
  Memory& memory_;
  const int warp_ = WarpNumber();
  Exchange exchange_{memory_.exchanges[kSplitsDepth ? warp_ : 0], memory_.boxes[warp_]};
};
