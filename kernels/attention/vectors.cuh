// Attention for a few queries, as in decoding, where tensor cores would take longer to start than
// plain arithmetic takes in all. A cluster has one head, and its blocks share the keys. A few
// neighbouring threads take a pair of keys at a time, with 16 bytes of each, and keep a softmax of
// their own. Those are joined by warp, by block and by cluster, in a fixed order.
//
// `Tile` also has kThreads and kCluster. Its kRows are all the queries of a head.
#pragma once

#include "attention/problem.cuh"

#ifdef __CUDA_ARCH__

#include "common/hopper.cuh"
#include "common/launch.cuh"
#include "row/rows.cuh"

template <class Tile>
class VectorAttention {
 public:
  template <class Locate, class RangeOf, class Logits>
  static void Run(const AttentionProblem& problem, AttentionTensors<Tile> tensors, Locate locate,
                  RangeOf /*range_of*/, Logits logits) {
    const int head = blockIdx.x / Tile::kCluster;
    const HeadStarts starts = StartsOf(head, locate);
    const VectorAttention attention{problem, tensors.keys + starts.keys,
                                    tensors.values + starts.values, head};
    __shared__ Memory memory;
    attention.Prefetch();
    if constexpr (Tile::kCluster > 1) {
      if (threadIdx.x == 0) {
        memory.arrivals.Init(1);
        memory.arrivals.ArriveExpecting(sizeof(memory.of_blocks));
        PublishBarriers();
      }
      __syncwarp();
      SyncCluster();
    }
    AwaitEarlierKernels();
    Piece queries[Tile::kRows];
#pragma unroll
    for (int row = 0; row < Tile::kRows; ++row) {
      queries[row] =
          Load<kPiece>(tensors.queries + starts.queries + row * problem.query_pitch + Column(),
                       Column() < Tile::kDepth);
    }
    Softmax softmax[Tile::kRows];
#pragma unroll 1
    for (int first = 0; first < problem.keys; first += kPairs * kKeysApart)
      attention.Attend(first + FirstKey(), queries, softmax, logits);
    Finish(softmax, memory, tensors.result + starts.result, problem.result_pitch);
  }

  const AttentionProblem& problem_;
  const typename Tile::Operand *keys_, *values_;
  const int head_;

 private:
  static constexpr int kPiece = 16 / sizeof(typename Tile::Operand);
  static constexpr int kPieces =
      (Tile::kDepth > Tile::kWidth ? Tile::kDepth : Tile::kWidth) / kPiece;
  static constexpr int kLanes = kPieces <= 4 ? 4 : kPieces <= 8 ? 8 : kPieces <= 16 ? 16 : 32;
  static_assert(kPieces <= kLanes);
  static constexpr int kWarps = Tile::kThreads / 32;
  static constexpr int kKeysApart = 2 * Tile::kThreads / kLanes * Tile::kCluster;
  static constexpr int kPairs = Tile::kKeys / kKeysApart;  // That a thread loads at once.
  using Piece = Vector<typename Tile::Operand, kPiece>;

  struct Softmax {
    f32 top = MinusInfinity(), sum = 0;
    f32 values[kPiece] = {};

    // Brings it to the scale of a logit that is at least its own largest, and gives the shift.
    f32 RaiseTo(f32 larger) {
      const f32 shift = ShiftFor(larger);
      const f32 correction = Power(top - shift);
      top = larger;
      sum *= correction;
#pragma unroll
      for (f32& value : values) value *= correction;
      return shift;
    }
  };

  // A row's weighted values, its largest logit and the sum of its weights.
  using Partial = f32[Tile::kWidth + 2];

  struct Memory {
    Partial of_warps[Tile::kRows][kWarps], of_blocks[Tile::kRows][Tile::kCluster];
    Barrier arrivals;
  };

  static f32 Power(f32 x) { return NormalExp2(x * kLog2OfE); }
  static int Column() { return threadIdx.x % kLanes * kPiece; }
  static int Rank() { return blockIdx.x % Tile::kCluster; }
  static int FirstKey() { return (Rank() * Tile::kThreads + threadIdx.x) / kLanes * 2; }

  // Into L2, which the kernel in front may still write to.
  void Prefetch() const {
    constexpr int kMostPairs = 8;
    if (Column() * sizeof(*keys_) % 32 != 0) return;
    for (int pair = 0, key = FirstKey(); pair < kMostPairs; ++pair, key += kKeysApart) {
      for (int own = key; own < min(key + 2, problem_.keys); ++own) {
        if (Column() < Tile::kDepth)
          asm volatile(
              "prefetch.global.L2 [%0];" ::"l"(keys_ + i64{own} * problem_.key_pitch + Column()));
        if (Column() < Tile::kWidth)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(values_ + i64{own} * problem_.value_pitch +
                                                        Column()));
      }
    }
  }

  template <class Logits>
  void Attend(int first_key, const Piece (&queries)[Tile::kRows], Softmax (&softmax)[Tile::kRows],
              Logits logits) const {
    const auto key_of = [&](int i) { return first_key + i / 2 * kKeysApart + i % 2; };
    Piece keys[2 * kPairs], values[2 * kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const bool exists = key_of(i) < problem_.keys;
      keys[i] = Load<kPiece>(keys_ + i64{key_of(i)} * problem_.key_pitch + Column(),
                             exists && Column() < Tile::kDepth);
      values[i] = Load<kPiece>(values_ + i64{key_of(i)} * problem_.value_pitch + Column(),
                               exists && Column() < Tile::kWidth);
    }
#pragma unroll
    for (int row = 0; row < Tile::kRows; ++row) {
      f32 scores[2 * kPairs] = {};
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
#pragma unroll
        for (int j = 0; j < kPiece; ++j) scores[i] = fma(queries[row][j], keys[i][j], scores[i]);
      }
      ReduceEachInWarp<kLanes>(scores, [](f32 a, f32 b) { return a + b; });
      const int last = problem_.keys - 1;
      f32 top = softmax[row].top;
#pragma unroll
      for (int i = 0; i < 2 * kPairs; i += 2) {
        logits(scores[i], scores[i + 1], head_, row, min(key_of(i), last & ~1),
               min(key_of(i + 1), last), [&](auto first, auto second) {
                 scores[i] = key_of(i) <= last ? Widen(first) : MinusInfinity();
                 scores[i + 1] = key_of(i + 1) <= last ? Widen(second) : MinusInfinity();
               });
        top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      }
      const f32 shift = softmax[row].RaiseTo(top);
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        const f32 weight = Power(scores[i] - shift);
        softmax[row].sum += weight;
#pragma unroll
        for (int j = 0; j < kPiece; ++j)
          softmax[row].values[j] = fma(weight, values[i][j], softmax[row].values[j]);
      }
    }
  }

  static void JoinInWarp(Softmax& softmax) {
    f32 top = softmax.top;
#pragma unroll
    for (int distance = kLanes; distance < 32; distance *= 2)
      top = fmaxf(top, __shfl_xor_sync(~0U, top, distance));
    softmax.RaiseTo(top);
#pragma unroll
    for (int distance = kLanes; distance < 32; distance *= 2) {
      softmax.sum += __shfl_xor_sync(~0U, softmax.sum, distance);
#pragma unroll
      for (f32& value : softmax.values) value += __shfl_xor_sync(~0U, value, distance);
    }
  }

  struct Joined {
    f32 value = 0, top = MinusInfinity(), sum = 0;
  };

  template <int kCount>
  static Joined Join(const Partial (&partials)[kCount], int column) {
    Joined joined;
#pragma unroll
    for (const Partial& partial : partials) joined.top = fmaxf(joined.top, partial[Tile::kWidth]);
#pragma unroll
    for (const Partial& partial : partials) {
      const f32 share = Power(partial[Tile::kWidth] - ShiftFor(joined.top));
      joined.value = fma(partial[column], share, joined.value);
      joined.sum = fma(partial[Tile::kWidth + 1], share, joined.sum);
    }
    return joined;
  }

  static void Finish(Softmax (&softmax)[Tile::kRows], Memory& memory, typename Tile::Result* result,
                     int pitch) {
    auto& of_warps = memory.of_warps;
#pragma unroll
    for (int row = 0; row < Tile::kRows; ++row) {
      JoinInWarp(softmax[row]);
      Partial& partial = of_warps[row][threadIdx.x / 32];
      if (threadIdx.x % 32 >= kLanes || Column() >= Tile::kWidth) continue;
#pragma unroll
      for (int j = 0; j < kPiece; ++j) partial[Column() + j] = softmax[row].values[j];
      if (Column() == 0) Assign(partial + Tile::kWidth, softmax[row].top, softmax[row].sum);
    }
    __syncthreads();
    const auto for_each_element = [](auto visit) {
      for (int i = threadIdx.x; i < Tile::kRows * Tile::kWidth; i += Tile::kThreads)
        visit(i / Tile::kWidth, i % Tile::kWidth);
    };
    const auto store = [&](int row, int column, Joined joined) {
      Store(result + i64{row} * pitch + column,
            Normalized<Tile>(joined.value, Normalizer<Tile>(joined.sum)));
    };
    if constexpr (Tile::kCluster == 1) {
      for_each_element(
          [&](int row, int column) { store(row, column, Join(of_warps[row], column)); });
    } else {
      for_each_element([&](int row, int column) {
        const Joined joined = Join(of_warps[row], column);
        f32* const partial = memory.of_blocks[row][Rank()];
        memory.arrivals.SendTo(0, partial + column, joined.value);
        if (column < 2)
          memory.arrivals.SendTo(0, partial + Tile::kWidth + column,
                                 column == 0 ? joined.top : joined.sum);
      });
      if (Rank() > 0) return;
      memory.arrivals.Wait(0);
      for_each_element(
          [&](int row, int column) { store(row, column, Join(memory.of_blocks[row], column)); });
    }
  }
};

#endif
