// tf32 and fp32 attention by wgmma. Each block stays on its multiprocessor and takes task after
// task. Each group of four warps has 64 rows, and one more group fills a ring of keys and values.
// It does so through its registers, because it rounds them, and tensor cores cannot read tf32
// values transposed.
//
// fp32 is three products of high and low parts, and the low parts of keys and values are enlarged.
//
// `Tile` also has:
//   kStages        Of the ring.
//   kValueColumns  Those of the result that one wgmma gives.
//   Wgmma          For kKeys and for kValueColumns, with its first operand in registers.
#pragma once

#include "attention/softmax.cuh"
#include "common/ampere.cuh"
#include "common/hopper.cuh"
#include "common/launch.cuh"

template <class Tile>
class Tf32Attention {
 public:
  template <class Locate, class RangeOf, class Logits>
  static void Run(const AttentionProblem& problem, AttentionTensors<Tile> tensors, Locate locate,
                  RangeOf range_of, Logits logits) {
    extern __shared__ __align__(1024) u8 shared[];
    Tf32Attention attention(problem, tensors, *reinterpret_cast<Memory*>(shared));
    attention.Start();
    AwaitEarlierKernels();
    if (__shfl_sync(~0U, threadIdx.x / 128, 0) == kGroups) {
      if constexpr (kGroups == 2) asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
      attention.Produce(locate, range_of);
    } else {
      if constexpr (kGroups == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
      attention.Consume(locate, range_of, logits);
    }
  }

 private:
  static constexpr int kGroups = Tile::kRows / 64;
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;
  // Rows are cut into panels of 128 bytes.
  static constexpr int kPanel = kStepBytes / 4;
  static constexpr int kKeyPanels = CeilDiv(Tile::kDepth, kPanel);
  static constexpr int kValuePanels = CeilDiv(Tile::kWidth, kPanel);
  static constexpr int kValueRuns = kValuePanels * kPanel / Tile::kValueColumns;
  using Scores = f32[Tile::kKeys / 2];
  using Sums = f32[kValueRuns][Tile::kValueColumns / 2];

  // The high parts, and then any low ones.
  template <int kPanels, int kRows>
  using Parts = u8[kIsSplit ? 2 : 1][kPanels][kRows * kStepBytes];

  // Values lie transposed. Each 8 keys are in the order 0, 2, 4, 6, 1, 3, 5, 7, so that weights
  // stay in their threads. Of each 32 columns, column 16a + 4b + c is in row 8c + 2b + a, so that
  // stores meet no bank conflicts and a thread gets runs of 4 columns.
  struct Memory {
    Parts<kKeyPanels, Tile::kKeys> keys[Tile::kStages];
    Parts<Tile::kKeys / kPanel, kValuePanels * kPanel> values[Tile::kStages];
    u8 queries[4 * kGroups][kKeyPanels][16 * kStepBytes];
    Ring<Tile::kStages> ring;
  };
  static_assert(sizeof(Memory) <= Tile::kSharedBytes);

  Tf32Attention(const AttentionProblem& problem, AttentionTensors<Tile> tensors, Memory& memory)
      : problem_(problem), tensors_(tensors), order_(problem), memory_(memory) {}

  void Start() {
    if (threadIdx.x == 0) memory_.ring.Init(4, 4 * kGroups);
    __syncthreads();
  }

  static void ArriveAsWarp(Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.Arrive();
  }

  static float4 LoadOrZeros(const f32* from, bool is_inside) {
    float4 loaded = {};
    asm volatile(
        "{ .reg .pred inside; setp.ne.b32 inside, %5, 0;"
        "  @inside ld.global.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4]; }"
        : "+f"(loaded.x), "+f"(loaded.y), "+f"(loaded.z), "+f"(loaded.w)
        : "l"(from), "r"(int{is_inside}));
    return loaded;
  }

  // Tensor cores drop the last 13 bits of a number. After this, that rounds it nearly to the
  // nearest, and no finite number becomes infinite.
  static f32 Enlarged(f32 value) { return __fmul_rz(value, 1 + 3.5e-4f); }

  template <int kPanels, int kBytes>
  static void StoreParts(float4 whole, u8 (*parts)[kPanels][kBytes], int panel, int offset) {
    // No low part is less, and it takes the place of an infinity's NaN.
    constexpr f32 kLeastLow = -0x1.8p127f;
    const f32 values[] = {whole.x, whole.y, whole.z, whole.w};
    f32 high[4], low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = Enlarged(values[i]);
      const f32 rest = values[i] - TruncateToTf32(high[i]);
      low[i] = fmaxf(rest * kLowEnlargement, kLeastLow);
    }
    *reinterpret_cast<float4*>(parts[0][panel] + offset) = {high[0], high[1], high[2], high[3]};
    if constexpr (kIsSplit)
      *reinterpret_cast<float4*>(parts[1][panel] + offset) = {low[0], low[1], low[2], low[3]};
  }

  // A thread has 4 columns of each panel, in every 16th key.
  struct HeldKeys {
    float4 vectors[Tile::kKeys / 16][kKeyPanels];

    HeldKeys(const f32* keys, const AttentionProblem& problem, int first_key) {
      const int column = threadIdx.x % 8 * 4;
#pragma unroll
      for (int pass = 0; pass < Tile::kKeys / 16; ++pass) {
        const int key = first_key + pass * 16 + threadIdx.x % 128 / 8;
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel) {
          vectors[pass][panel] =
              LoadOrZeros(keys + i64{key} * problem.key_pitch + column + panel * kPanel,
                          key < problem.keys && column + panel * kPanel < Tile::kDepth);
        }
      }
    }

    void Store(Parts<kKeyPanels, Tile::kKeys>& stage) const {
      const int offset = Swizzled(threadIdx.x % 128 / 8, threadIdx.x % 8);
#pragma unroll
      for (int pass = 0; pass < Tile::kKeys / 16; ++pass) {
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel)
          StoreParts(vectors[pass][panel], stage, panel, offset + pass * 16 * kStepBytes);
      }
    }
  };

  // A thread has squares of 4 columns by the 4 even or odd keys of 8.
  struct HeldValues {
    static constexpr int kDown = Tile::kKeys / 4;
    static constexpr int kPasses = CeilDiv(kDown * kValuePanels, 16);
    float4 squares[kPasses][4];

    static int Down() { return threadIdx.x % 128 / 8 % kDown; }
    static int Panel(int pass) { return pass * 16 / kDown + threadIdx.x % 128 / 8 / kDown; }

    HeldValues(const f32* values, const AttentionProblem& problem, int first_key) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first_key + Down() / 2 * 8 + Down() % 2 + 2 * i;
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const int column = Panel(pass) * kPanel + threadIdx.x % 8 * 4;
          squares[pass][i] = LoadOrZeros(values + i64{key} * problem.value_pitch + column,
                                         key < problem.keys && column < Tile::kWidth);
        }
      }
    }

    void Store(Parts<Tile::kKeys / kPanel, kValuePanels * kPanel>& stage) const {
      const int offset = Swizzled(threadIdx.x % 4 * 2 + threadIdx.x % 8 / 4, Down() % 8);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (Panel(pass) >= kValuePanels) break;
        const auto store = [&](int column, float4 keys) {
          StoreParts(keys, stage, Down() / 8,
                     offset + (Panel(pass) * kPanel + column * 8) * kStepBytes);
        };
        const auto& [a, b, c, d] = squares[pass];
        store(0, {a.x, b.x, c.x, d.x});
        store(1, {a.y, b.y, c.y, d.y});
        store(2, {a.z, b.z, c.z, d.z});
        store(3, {a.w, b.w, c.w, d.w});
      }
    }
  };

  template <class Locate, class RangeOf>
  void Produce(Locate locate, RangeOf range_of) {
    Slot<Tile::kStages> slot(0);
    for (u32 nth = 0; TaskNumber(nth) < order_.count; ++nth) {
      const Task task = order_[TaskNumber(nth)];
      const HeadStarts starts = StartsOf(task.head, locate);
      const KeyTiles tiles = KeyTilesOf<Tile>(problem_, task, range_of);
#pragma unroll 1
      for (int tile = 0; tile < tiles.count; ++tile, ++slot) {
        const int key = tiles.first_key + tile * Tile::kKeys;
        const HeldKeys keys(tensors_.keys + starts.keys, problem_, key);
        const HeldValues values(tensors_.values + starts.values, problem_, key);
        memory_.ring.empty[slot.stage].Wait(slot.lap - 1);
        keys.Store(memory_.keys[slot.stage]);
        values.Store(memory_.values[slot.stage]);
        PublishShared();  // It would also wait for any loads of the next tile.
        ArriveAsWarp(memory_.ring.full[slot.stage]);
      }
    }
  }

  // Each warp copies its own.
  template <class Locate>
  void FetchQueries(u32 nth, Locate locate) {
    if (TaskNumber(nth) >= order_.count) return;
    const Task task = order_[TaskNumber(nth)];
    const Matrix queries = MatrixAt(tensors_.queries + StartsOf(task.head, locate).queries,
                                    problem_.query_pitch, Tile::kDepth);
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      CopyRows<16, 32>(queries, 0, task.row + threadIdx.x / 32 * 16, problem_.queries,
                       panel * kStepBytes, memory_.queries[threadIdx.x / 32][panel]);
    }
    CommitCopies();
  }

  static u32 Pinned(f32 value) {
    u32 bits = BitCast<u32>(value);
    asm volatile("" : "+r"(bits));
    return bits;
  }

  // Gives the descriptor of a slice of one part. The operand begins `offset` bytes into each part.
  template <int kPanels, int kBytes>
  static auto SlicesOf(const u8 (*parts)[kPanels][kBytes], int offset) {
    return [first = Descriptor(SharedAddress(parts) + offset)](int part, int slice) {
      return first + ((part * kPanels + slice / 4) * kBytes + slice % 4 * kSliceBytes) / 16;
    };
  }

  // A query or a key may be tiny or huge, so the small products have enlarged sums of their own.
  template <int kSlices>
  struct Queries {
    u32 high[kSlices][4], low[kSlices][4];

    void Set(int slice, int i, f32 value) {
      high[slice][i] = Pinned(kIsSplit ? value : Enlarged(value));
      if constexpr (kIsSplit)
        low[slice][i] = Pinned((value - TruncateToTf32(value)) * kLowEnlargement);
    }

    void Multiply(auto keys, Scores& sums) const {
      Scores small;
      Pin(sums);
      if constexpr (kIsSplit) Pin(small);
      FenceWgmma();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if constexpr (kIsSplit) {
          Tile::Wgmma(small, low[slice], keys(0, slice), slice > 0);
          Tile::Wgmma(small, high[slice], keys(1, slice), true);
        }
        Tile::Wgmma(sums, high[slice], keys(0, slice), slice > 0);
      }
      CommitWgmma();
      AwaitWgmma<0>();
      Pin(sums);
      if constexpr (kIsSplit) {
        Pin(small);
#pragma unroll
        for (int i = 0; i < Tile::kKeys / 2; ++i) sums[i] = JoinProducts(sums[i], small[i]);
      }
    }
  };

  // A weight shrinks to meet an enlarged low part. Its own low part is not zero, so that an
  // infinite value stays infinite.
  struct Weights {
    static constexpr int kSlices = Tile::kKeys / 8;
    u32 high[kSlices][4], low[kSlices][4], shrunk[kSlices][4];

    void Set(int slice, int i, f32 value) {
      // It is about what tensor cores cut from a low part, and less than a last place.
      constexpr f32 kLeastShare = 5.9e-8f;
      high[slice][i] = Pinned(kIsSplit ? value : Enlarged(value));
      if constexpr (kIsSplit) {
        low[slice][i] = Pinned(fma(value, kLeastShare, value - TruncateToTf32(value)));
        shrunk[slice][i] = Pinned(value * (1 / kLowEnlargement));
      }
    }

    // In fp32 it replaces the sums, with the small products first. Otherwise it adds to them.
    void Multiply(auto values, f32 (&sums)[Tile::kValueColumns / 2]) const {
      Pin(sums);
      FenceWgmma();
      if constexpr (kIsSplit) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          Tile::Wgmma(sums, low[slice], values(0, slice), slice > 0);
          Tile::Wgmma(sums, shrunk[slice], values(1, slice), true);
        }
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        Tile::Wgmma(sums, high[slice], values(0, slice), true);
      CommitWgmma();
      AwaitWgmma<0>();
      Pin(sums);
    }
  };

  // Tensor cores truncate as they add, so fp32 sums move to ordinary registers every 64 terms.
  template <int kFirstSlice = 0>
  void Score(Slot<Tile::kStages> slot, Scores& scores) {
    constexpr int kLeft = CeilDiv(Tile::kDepth, 8) - kFirstSlice;
    constexpr int kSlices = kLeft < 8 ? kLeft : 8;
    const int lane = threadIdx.x % 32;
    Queries<kSlices> queries;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      u32 bits[4];
      LoadFragment(memory_.queries[threadIdx.x / 32][(kFirstSlice + slice) / 4] +
                       Swizzled(lane % 16, slice % 4 * 2 + lane / 16),
                   bits);
#pragma unroll
      for (int i = 0; i < 4; ++i) queries.Set(slice, i, BitCast<f32>(bits[i]));
    }
    if constexpr (kFirstSlice == 0) memory_.ring.full[slot.stage].Wait(slot.lap);
    Scores part;
    queries.Multiply(SlicesOf(memory_.keys[slot.stage], kFirstSlice / 4 * Tile::kKeys * kStepBytes),
                     part);
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; ++i)
      scores[i] = kFirstSlice == 0 ? part[i] : scores[i] + part[i];
    if constexpr (kLeft > kSlices) Score<kFirstSlice + kSlices>(slot, scores);
  }

  void AddValues(Slot<Tile::kStages> slot, const Scores& scores, Sums& sums) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; ++i) weights.Set(i / 4, i % 2 * 2 + i / 2 % 2, scores[i]);
#pragma unroll
    for (int run = 0; run < kValueRuns; ++run) {
      f32 part[Tile::kValueColumns / 2];
      weights.Multiply(SlicesOf(memory_.values[slot.stage], run * Tile::kValueColumns * kStepBytes),
                       kIsSplit ? part : sums[run]);
      if constexpr (kIsSplit) {
#pragma unroll
        for (int i = 0; i < Tile::kValueColumns / 2; ++i) sums[run][i] += part[i];
      }
    }
    ArriveAsWarp(memory_.ring.empty[slot.stage]);
  }

  void Finish(RunningSoftmax<Tile>& softmax, const Sums& sums, typename Tile::Result* result) {
    f32 values[kValuePanels * kPanel / 2];
#pragma unroll
    for (int i = 0; i < kValuePanels * kPanel / 2; ++i) {
      const int own = i / 16 * 16 + (i % 8 / 4 * 2 + i % 2) * 4 + i / 2 % 2 * 2 + i % 16 / 8;
      values[i] = sums[own / (Tile::kValueColumns / 2)][own % (Tile::kValueColumns / 2)];
    }
    const auto column_of = [](int i) {
      return i / 8 * 16 + int(threadIdx.x % 4) * 4 + i % 8 / 4 * 2;
    };
    if (!softmax.Normalize(values, column_of)) return;
    softmax.template StoreRows<4>(
        values, column_of, [&](int row) { return result + i64{row} * problem_.result_pitch; });
  }

  template <class Locate, class RangeOf, class Logits>
  void Consume(Locate locate, RangeOf range_of, Logits logits) {
    Slot<Tile::kStages> slot(0);
    FetchQueries(0, locate);
    for (u32 nth = 0; TaskNumber(nth) < order_.count; ++nth) {
      Task task = order_[TaskNumber(nth)];
      const KeyTiles tiles = KeyTilesOf<Tile>(problem_, task, range_of);
      task.row += threadIdx.x / 32 * 16;
      RunningSoftmax<Tile> softmax(problem_, task, range_of);
      Sums sums = {};
      AwaitCopies<0>();
      __syncwarp();
      if (tiles.count == 0) FetchQueries(nth + 1, locate);
#pragma unroll 1
      for (int tile = 0; tile < tiles.count; ++tile, ++slot) {
        Scores scores;
        Score(slot, scores);
        if (tile + 1 == tiles.count) FetchQueries(nth + 1, locate);
        softmax.Weigh(scores, tiles.first_key + tile * Tile::kKeys, logits);
#pragma unroll
        for (auto& run : sums) softmax.Correct(run);
        AddValues(slot, scores, sums);
      }
      Finish(softmax, sums, tensors_.result + StartsOf(task.head, locate).result);
    }
  }

  const AttentionProblem& problem_;
  const AttentionTensors<Tile> tensors_;
  const TaskOrder<Tile> order_;
  Memory& memory_;
};
