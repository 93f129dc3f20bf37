// Attention by cp.async and mma.sync, for sm_80 and later. A block does one task. The next tile of
// keys loads while values are summed, and the next tile of values while keys are scored.
//
// fp32 is three tf32 products of a high and a low part. The two small ones have sums of their own,
// which are dropped where the large one is not finite, so that an infinity stays one.
#pragma once

#include "attention/problem.cuh"

#ifdef __CUDA_ARCH__

#include "attention/softmax.cuh"
#include "common/ampere.cuh"

template <class Tile>
class PortableAttention {
 public:
  template <class Locate, class RangeOf, class Logits>
  static void Run(const AttentionProblem& problem, AttentionTensors<Tile> tensors, Locate locate,
                  RangeOf range_of, Logits logits) {
    extern __shared__ __align__(1024) u8 shared[];
    Memory& memory = *reinterpret_cast<Memory*>(shared);
    Task task = TaskOrder<Tile>(problem)[blockIdx.x];
    const HeadStarts starts = StartsOf(task.head, locate);
    const Matrix keys = MatrixAt(tensors.keys + starts.keys, problem.key_pitch, Tile::kDepth);
    const Matrix values =
        MatrixAt(tensors.values + starts.values, problem.value_pitch, Tile::kWidth);
    CopyPanels(MatrixAt(tensors.queries + starts.queries, problem.query_pitch, Tile::kDepth),
               task.row, problem.queries, memory.queries);
    const KeyTiles tiles = KeyTilesOf<Tile>(problem, task, range_of);
    CopyPanels(keys, tiles.first_key, problem.keys, memory.keys);

    task.row += threadIdx.x / 32 * 16;
    const bool has_rows = task.row < problem.queries;
    RunningSoftmax<Tile> softmax(problem, task, range_of);
    Sums sums = {};
#pragma unroll 1
    for (int tile = 0; tile < tiles.count; ++tile) {
      const int key = tiles.first_key + tile * Tile::kKeys;
      AwaitCopies<0>();
      __syncthreads();
      CopyPanels(values, key, problem.keys, memory.values);
      Scores scores = {};
      if (has_rows) {
        Score(memory, scores);
        softmax.Weigh(scores, key, logits);
        softmax.Correct(sums);
      }
      AwaitCopies<0>();
      __syncthreads();
      if (tile + 1 < tiles.count) CopyPanels(keys, key + Tile::kKeys, problem.keys, memory.keys);
      if (has_rows) AddValues(memory, scores, sums);
    }
    AwaitCopies<0>();
    const auto column_of = [](int i) {
      return kIs16Bit ? ColumnOfSum(i) : i / 16 * 32 + int(threadIdx.x % 4) * 8 + i % 16 / 4 * 2;
    };
    if (!softmax.Normalize(sums, column_of)) return;
    softmax.StoreRows(sums, column_of, [&](int row) {
      return tensors.result + starts.result + i64{row} * problem.result_pitch;
    });
  }

 private:
  using Operand = typename Tile::Operand;
  static constexpr bool kIs16Bit = sizeof(Operand) == 2;
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;
  static constexpr int kPanel = kStepBytes / sizeof(Operand);
  using Scores = f32[Tile::kKeys / 2];
  using Sums = f32[CeilDiv(Tile::kWidth, kIs16Bit ? 16 : 32) * (kIs16Bit ? 8 : 16)];

  struct Memory {
    u8 queries[CeilDiv(Tile::kDepth, kPanel)][Tile::kRows * kStepBytes];
    u8 keys[CeilDiv(Tile::kDepth, kPanel)][Tile::kKeys * kStepBytes];
    u8 values[CeilDiv(Tile::kWidth, kPanel)][Tile::kKeys * kStepBytes];
  };
  static_assert(sizeof(Memory) <= Tile::kSharedBytes);

  template <int kPanels, int kBytes>
  static void CopyPanels(const Matrix& matrix, int first, int rows, u8 (&to)[kPanels][kBytes]) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      CopyRows<kBytes / kStepBytes, Tile::kRows * 2>(matrix, 0, first, rows, panel * kStepBytes,
                                                     to[panel]);
    }
    CommitCopies();
  }

  // An operand of an instruction, as tensor cores take it.
  struct Fragment {
    u32 high[4], low[4];

    explicit Fragment(const u32 (&bits)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const f32 value = BitCast<f32>(bits[i]);
        high[i] = kIs16Bit ? bits[i] : BitCast<u32>(RoundToTf32(value));
        if constexpr (kIsSplit) {
          // The factor is 1. If the assembler knew, it would pass `bits` and spend a move on each.
          high[i] = bits[i] & ~0x1fffU * gridDim.y;
          low[i] = BitCast<u32>((value - BitCast<f32>(high[i])) * kLowEnlargement);
        }
      }
    }
  };

  static void Multiply(const Fragment& a, const Fragment& b, f32* sums, f32* small) {
    if constexpr (kIsSplit) {
      Mma<Operands::kTf32>(a.low, b.high, small);
      Mma<Operands::kTf32>(a.high, b.high, sums);
      Mma<Operands::kTf32>(a.high, b.low, small);
    } else {
      Mma<Tile::kOperands>(a.high, b.high, sums);
    }
  }

  static f32 Joined(f32 sum, f32 small) { return kIsSplit ? JoinProducts(sum, small) : sum; }

  static Fragment LoadSlice(const u8* rows, int slice) {
    const int lane = threadIdx.x % 32;
    u32 bits[4];
    LoadFragment(rows + Swizzled(lane % 16, slice * 2 + lane / 16), bits);
    return Fragment(bits);
  }

  static void Score(const Memory& memory, Scores& scores) {
    constexpr int kSlices = CeilDiv(Tile::kDepth * sizeof(Operand), kSliceBytes);
    Scores part = {}, small = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const Fragment queries =
          LoadSlice(memory.queries[slice / 4] + threadIdx.x / 32 * 16 * kStepBytes, slice % 4);
#pragma unroll
      for (int key = 0; key < Tile::kKeys; key += 16) {
        Multiply(queries, LoadSlice(memory.keys[slice / 4] + key * kStepBytes, slice % 4),
                 (kIsSplit ? part : scores) + key / 2, small + key / 2);
      }
      // Tensor cores truncate as they add, so fp32 sums move to ordinary registers after a panel.
      if (!kIsSplit || (slice % 4 < 3 && slice + 1 < kSlices)) continue;
#pragma unroll
      for (int i = 0; i < Tile::kKeys / 2; ++i) {
        scores[i] = slice < 4 ? part[i] : scores[i] + part[i];
        part[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; ++i) scores[i] = Joined(scores[i], small[i]);
  }

  static void AddValues(const Memory& memory, const Scores& weights, Sums& sums)
    requires kIs16Bit
  {
    const int lane = threadIdx.x % 32;
    u32 pairs[Tile::kKeys / 16][4];
    NarrowWeights<Tile>(weights, pairs);
#pragma unroll
    for (int key = 0; key < Tile::kKeys; key += 16) {
#pragma unroll
      for (int column = 0; column < Tile::kWidth; column += 16) {
        u32 values[4];
        LoadTransposedFragment(
            memory.values[column / kPanel] +
                Swizzled(key + lane / 16 * 8 + lane % 8, column % kPanel / 8 + lane / 8 % 2),
            values);
        Mma<Tile::kOperands>(pairs[key / 16], values, sums + column / 2);
      }
    }
  }

  // Keys and columns are permuted, so that the weights stay in their threads and each load takes
  // four columns. A thread is left with 8 neighbouring columns of every 32.
  static void AddValues(const Memory& memory, const Scores& weights, Sums& sums)
    requires(!kIs16Bit)
  {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int panel = 0; panel < CeilDiv(Tile::kWidth, kPanel); ++panel) {
      f32 large[16] = {}, small[16] = {};
#pragma unroll
      for (int key = 0; key < Tile::kKeys; key += 8) {
        const auto bits = [&](int i) { return BitCast<u32>(weights[key / 2 + i]); };
        const auto load = [&](int row) {
          return *reinterpret_cast<const uint4*>(memory.values[panel] + Swizzled(row, lane / 4));
        };
        const Fragment own({bits(0), bits(2), bits(1), bits(3)});
        const uint4 even = load(key + lane % 4 * 2), odd = load(key + lane % 4 * 2 + 1);
        Multiply(own, Fragment({even.x, even.y, odd.x, odd.y}), large, small);
        Multiply(own, Fragment({even.z, even.w, odd.z, odd.w}), large + 8, small + 8);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int column = i % 2 * 4 + i / 4;
        sums[panel * 16 + column / 2 * 4 + i / 2 % 2 * 2 + column % 2] +=
            Joined(large[i], small[i]);
      }
    }
  }
};

#endif
