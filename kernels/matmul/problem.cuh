// How a generated kernel describes a matmul to a main loop.
#pragma once

#include "common/storage.cuh"

enum class Operands {
  kI8,
  kU8,  // B stays signed.
  kE4m3,
  kF16,
  kBf16,
  kTf32,
  // Scaled fp32 rows, in which every 32 high fp16 halves are followed by their 32 low halves.
  kSplit,
  // Enlarged fp32, of which tensor cores read the upper bits. B's low parts are a third operand.
  kTf32Parts,
};

inline constexpr int ElementBytes(Operands operands) {
  if (operands <= Operands::kE4m3) return 1;
  return operands == Operands::kTf32 || operands == Operands::kTf32Parts ? 4 : 2;
}

template <bool kIsExact>
struct Accumulator {
  using Type = f32;
};
template <>
struct Accumulator<true> {
  using Type = i32;
};
template <class Tile>
using Sum = typename Accumulator<Tile::kOperands <= Operands::kU8>::Type;

// Both operands have K along their rows. One step along K takes this much of each row.
inline constexpr int kStepBytes = 128;
// One instruction takes this much of each row.
inline constexpr int kSliceBytes = 32;

inline constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

struct Extents {
  int depth, height, width;
};

// The result of a convolution, and the tiles in each of its planes. See patches.cuh.
struct Image {
  u32 depth, height, width, down, across;
};

struct Problem {
  int batch, m, n, steps;
  bool a_has_batch, b_has_batch;
  // What undoes the scaling of each split row. A NaN in `a_units` says that halves will not do.
  const f32* a_units = nullptr;
  const f32* b_units = nullptr;
  const f32* tf32_range = nullptr;
  // In a grouped GEMM, an earlier kernel chooses the matrix of B for each one of A.
  const i32* matrices_of_b = nullptr;
  u32 last_of_b = 0;
  // With patches, each tile of it counts as a matrix of the batch.
  Image image = {};
  int first_step = 0;        // Of the block's slice. See slices.cuh.
  bool is_backward = false;  // The tiles begin with the last rows.

  int MatrixOfB(int matrix) const {
    if (matrices_of_b == nullptr) return b_has_batch ? matrix : 0;
    // A launch that is timed alone may find anything there.
    const u32 chosen = matrices_of_b[matrix];
    return chosen < last_of_b ? chosen : last_of_b;
  }
};

// tf32 would drop the low part of a tiny number, so both sides of a split matmul are enlarged.
inline constexpr f32 kTf32Enlargement = 0x1p24f;
inline constexpr f32 kTf32SumUnit = 1 / (kTf32Enlargement * kTf32Enlargement);

struct Tf32Range {
  f32 weight_unit;  // What undoes the weights' enlargement.
  f32 input_limit;  // From this magnitude on, an input needs plain fp32. It is 0 if the weights do.

  static Tf32Range At(const f32* pair) { return {pair[0], pair[1]}; }
  // It comes from DRAM, so it must start here. The assembler moves a plain load down to its use.
  static f32 StartLoadingInputLimit(const volatile f32* pair) { return pair[1]; }
};

template <class... Values>
inline void Assign(f32* to, Values... values) {
  ((*to++ = Widen(values)), ...);
}

// All in bytes.
struct Matrix {
  const u8* data;
  i64 pitch, batch_stride;
  int row_bytes;
};

struct OperandMatrices {
  Matrix a, b;
};
