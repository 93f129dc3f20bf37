// A matmul of standardized rows that reads the plain ones, and then scales its sums. The matmul
// that stored the rows may have left the moments of their runs. Else the warps add up each
// row while the tensor cores multiply it. With a mean, the rows of B add up to about 0.
//
// `Tile` also has A's type Operand, kDepth, which is K, kCenters, and kRuns, which is 0 if
// none were left.
#pragma once

#include "common/ampere.cuh"
#include "matmul/box_epilogue.cuh"

struct RowNorm {
  Matrix a, b;
  f32 epsilon;
  const f32* totals;  // Of each row of B.
  f32* statistics;    // If not null, it gets each row's mean and scale.
  const f32* run_sums;
};

template <class Tile>
inline constexpr bool kHasRunSums = requires { requires Tile::kRuns > 0; };

template <class Tile>
using OperandPair = Vector<typename Tile::Operand, 2>;

inline f32 SumOverQuad(f32 value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

// Of a warp's rows. A thread has a quarter of two in each block.
template <class Tile>
class RowMoments {
 public:
  void AddRuns(const Problem& problem, Corner corner, const RowNorm& norm) {
    constexpr int kRuns = Tile::kRuns;
    const int lane = threadIdx.x % 32;
#pragma unroll 8
    for (int first = 0; first < kRuns; first += 4) {
      const int run = first + lane % 4;
      const bool exists = kRuns % 4 == 0 || run < kRuns;
      const f32* squares = norm.run_sums + i64{run} * problem.m;
      const f32* sums = squares + i64{kRuns} * problem.m;
#pragma unroll
      for (int i = 0; i < 2 * kBlocks<Tile>; ++i) {
        const int row = RowAt<Tile>(problem, corner, i / 2 * 64 + i % 2 * 8 + lane / 4).number;
        squares_[i / 2][i % 2] += Load<1>(squares + row, exists)[0];
        if constexpr (Tile::kCenters) sums_[i / 2][i % 2] += Load<1>(sums + row, exists)[0];
      }
    }
  }

  void AddStage(const u8* stage, int first_row) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int number = 0; number < 4 * kBlocks<Tile>; ++number) {
      const int block = number / 4;
      u32 pairs[4];
      LoadFragment(stage + Swizzled(first_row + block * 64 + lane % 16, number % 4 * 2 + lane / 16),
                   pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const f32 x = BitCast<OperandPair<Tile>>(pairs[i / 2])[i % 2];
        if constexpr (Tile::kCenters) sums_[block][i / 2 % 2] += x;
        squares_[block][i / 2 % 2] = fma(x, x, squares_[block][i / 2 % 2]);
      }
    }
  }

  // It needs no sums, so it can run while the last step does. `corner` is the warp's.
  void FindScales(const Problem& problem, Corner corner, const RowNorm& norm) {
    u32 found = 0;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks<Tile>; ++i) {
      const int block = i / 2, half = i % 2;
      const f32 mean = means_[block][half] = Tile::kCenters ? MeanOf(sums_[block][half]) : 0;
      const f32 variance = MeanOf(squares_[block][half]) - mean * mean;
      scales_[block][half] = rsqrtf(variance + norm.epsilon);
      const bool is_shifted = 4 * mean * mean >= variance;
      const bool cancels =
          isfinite(mean) & !(isfinite(variance) & mean * mean <= kMostShift * variance);
      if (RowOf(corner, block, half) < problem.m)
        found |= ((is_shifted ? kIsShifted : 0) | (cancels ? kCancels : 0)) << 2 * block;
    }
    if constexpr (Tile::kCenters) troubles_ = __reduce_or_sync(~0U, found);
    StoreStatistics(problem, corner, norm);
  }

  void Standardize(const Problem& problem, Corner corner, const RowNorm& norm, Sums<Tile>& sums) {
    if (Tile::kCenters && __builtin_expect(troubles_ != 0, false))
      Mend(problem, corner, norm, sums);
    ForEachSum<Tile>([&](int block, int i) { sums[block][i] *= scales_[block][i / 2 % 2]; });
  }

 private:
  static f32 MeanOf(f32 quarter) { return SumOverQuad(quarter) * (1.0f / Tile::kDepth); }
  // A mean of 16 standard deviations takes 8 of the variance's 24 bits.
  static constexpr f32 kMostShift = 16 * 16;

  // Two bits for each block.
  static constexpr u32 kIsShifted = 1, kCancels = 2;

  static int RowOf(Corner corner, int block, int half) {
    return corner.row + block * 64 + half * 8 + threadIdx.x % 32 / 4;
  }

  void StoreStatistics(const Problem& problem, Corner corner, const RowNorm& norm) const {
    if (norm.statistics == nullptr || corner.column + threadIdx.x % 4 != 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks<Tile>; ++i) {
      if (const int row = RowOf(corner, i / 2, i % 2); row < problem.m)
        Store(norm.statistics + 2 * row, means_[i / 2][i % 2], scales_[i / 2][i % 2]);
    }
  }

  void Mend(const Problem& problem, Corner corner, const RowNorm& norm, Sums<Tile>& sums) {
#pragma unroll
    for (int block = 0; block < kBlocks<Tile>; ++block) {
      const Corner own = {corner.batch, corner.row + block * 64, corner.column};
      if (troubles_ >> 2 * block & kCancels) {
        MultiplyCentered(problem, own, norm, means_[block], scales_[block], sums[block]);
      } else if (troubles_ >> 2 * block & kIsShifted) {
        SubtractMeans(problem, own, norm, means_[block], sums[block]);
      }
    }
    StoreStatistics(problem, corner, norm);
#pragma unroll
    for (int block = 0; block < kBlocks<Tile>; ++block) {
      if (troubles_ >> 2 * block & kCancels) scales_[block][0] = scales_[block][1] = 1;
    }
  }

  // B's rounding leaves this much of them in the sums.
  static void SubtractMeans(const Problem& problem, Corner corner, const RowNorm& norm,
                            const f32 (&means)[2], f32 (&sums)[Tile::kColumns / 2]) {
    const int first = corner.column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < Tile::kColumns / 2; ++i) {
      const int further = i / 4 * 8 + i % 2;
      if (!Tile::kIsRagged || further < problem.n - first)
        sums[i] -= means[i / 2 % 2] * norm.totals[first + further];
    }
  }

  // Starts again from memory, and standardizes the rows before it multiplies them.
  static void MultiplyCentered(const Problem& problem, Corner corner, const RowNorm& norm,
                               f32 (&means)[2], f32 (&scales)[2], f32 (&sums)[Tile::kColumns / 2]) {
    const int lane = threadIdx.x % 32;
    const auto exists = [](int k, int i) { return k + i / 2 * 8 < Tile::kDepth; };
    // Register `i` of the fragment that begins at that row and k.
    const auto load = [&](const Matrix& matrix, int top, int rows, int k, int i) -> u32 {
      const u8* row = matrix.data + min(top + i % 2 * 8 + lane / 4, rows - 1) * matrix.pitch;
      return exists(k, i) ? reinterpret_cast<const u32*>(row)[k / 2 + i / 2 * 4 + lane % 4] : 0;
    };
    const auto centered = [&](int k, int i) {
      const auto pair = BitCast<OperandPair<Tile>>(load(norm.a, corner.row, problem.m, k, i));
      return exists(k, i) ? float2{pair[0] - means[i % 2], pair[1] - means[i % 2]} : float2{};
    };
    // The first pass corrects the means, so that a row of equal numbers gives zeros.
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      f32 rests[2] = {}, squares[2] = {};
#pragma unroll 1
      for (int k = 0; k < Tile::kDepth; k += 16) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = centered(k, i);
          rests[i % 2] += pair.x + pair.y;
          squares[i % 2] += pair.x * pair.x + pair.y * pair.y;
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (pass == 0) means[half] += MeanOf(rests[half]);
        scales[half] = rsqrtf(MeanOf(squares[half]) + norm.epsilon);
      }
    }
    // A few columns at a time, into local memory. In registers they would crowd the usual path.
    volatile f32 spilled[Tile::kColumns / 2];
#pragma unroll 1
    for (int left = 0; left < Tile::kColumns; left += 16) {
      f32 part[8] = {};
#pragma unroll 1
      for (int k = 0; k < Tile::kDepth; k += 16) {
        u32 a[4], b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = centered(k, i);
          a[i] = NarrowPair<typename Tile::Operand>(pair.x * scales[i % 2], pair.y * scales[i % 2]);
          b[i] = load(norm.b, corner.column + left, problem.n, k, i);
        }
        Mma<Tile::kOperands>(a, b, part);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) spilled[left / 2 + i] = part[i];
    }
#pragma unroll
    for (int i = 0; i < Tile::kColumns / 2; ++i) sums[i] = spilled[i];
  }

  f32 sums_[kBlocks<Tile>][2] = {}, squares_[kBlocks<Tile>][2] = {};
  f32 means_[kBlocks<Tile>][2], scales_[kBlocks<Tile>][2];
  u32 troubles_ = 0;
};

// The input of an inner matmul lies whole in shared memory, where its group standardizes it.
template <class Tile>
inline void StandardizeInPlace(u8* input, int first_row, f32 epsilon) {
  using Eight = Vector<typename Tile::Operand, 8>;
  const int lane = threadIdx.x % 32;
  const int row = first_row + threadIdx.x / 32 % 4 * 16 + lane % 16;
  constexpr int kVectors = Tile::kInnerDepth / 8;
  uint4 held[CeilDiv(kVectors, 2)];
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < CeilDiv(kVectors, 2); ++i) {
      const int vector = 2 * i + lane / 16;
      u8* place = input + i / 4 * Tile::kRows * kStepBytes + Swizzled(row, vector % 8);
      if (2 * i + 1 < kVectors || vector < kVectors)
        visit(held[i], *reinterpret_cast<uint4*>(place));
    }
  };
  for_each_vector([](uint4& own, const uint4& place) { own = place; });
  const auto mean_of = [&](auto term) {
    f32 parts[2] = {};
    for_each_vector([&](uint4 own, uint4& /*place*/) {
      const auto x = BitCast<Eight>(own);
#pragma unroll
      for (int i = 0; i < 8; ++i) parts[i % 2] += term(x[i]);
    });
    const f32 sum = parts[0] + parts[1];
    return (sum + __shfl_xor_sync(~0U, sum, 16)) / Tile::kInnerDepth;
  };
  const f32 mean = Tile::kCenters ? mean_of([](f32 x) { return x; }) : 0;
  const f32 scale = rsqrtf(mean_of([&](f32 x) { return (x - mean) * (x - mean); }) + epsilon);
  for_each_vector([&](uint4 own, uint4& place) {
    const auto x = BitCast<Eight>(own);
    const auto pair = [&](int i) {
      return NarrowPair<typename Tile::Operand>((x[i] - mean) * scale, (x[i + 1] - mean) * scale);
    };
    place = {pair(0), pair(2), pair(4), pair(6)};
  });
  PublishShared();
  SyncThreadsOf(1 + first_row / 64, 128);
}
