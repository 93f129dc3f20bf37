// What the two main loops of a matmul share: the layout of a stage, the order of the tiles, fp32
// by halves, and the way from the sums to the generated epilogue.
//
// A kernel describes itself in a struct, `Tile` here:
//   kOperands          How the operands are stored.
//   kRows, kColumns    Of the result, in one tile.
//   kGroups            The groups of four warps that share a tile's rows.
//   kStages            The steps along K that shared memory holds.
//   kSubtile, kLanes   The epilogue takes kSubtile neighbouring sums at once, in kLanes threads.
//   kTransformWidth    If not 0, see TransformFragments.
#pragma once

#include "matmul/problem.cuh"

// Tensor cores truncate as they add, so fp32 sums move to ordinary registers this often.
// Of fp8 products they keep only 14 bits.
template <class Tile>
inline constexpr int kStepsPerPromotion = Tile::kOperands == Operands::kE4m3 ? 1 : 4;

template <class Tile>
inline constexpr int kBlocks = Tile::kRows / Tile::kGroups / 64;
template <class Tile>
inline constexpr int kRowsOfB = Tile::kColumns * (Tile::kOperands == Operands::kTf32Parts ? 2 : 1);
template <class Tile>
inline constexpr bool kHasPatches = requires { Tile::kPatchWidth; };
// Along K of the matmul that A follows from, if there is one. See MultiplyChained.
template <class Tile>
inline constexpr int kInnerSteps = 0;
template <class Tile>
  requires(Tile::kInnerDepth > 0)
inline constexpr int kInnerSteps<Tile> = (Tile::kInnerDepth + 63) / 64;
// Both kinds have their input in a ring of its own.
template <class Tile>
inline constexpr bool kHasInputRing = kHasPatches<Tile> || kInnerSteps<Tile> > 0;
template <class Tile>
inline constexpr int kStagedRows = kHasInputRing<Tile> ? 64 * kInnerSteps<Tile> : Tile::kRows;
template <class Tile>
inline constexpr int kStageBytes = (kStagedRows<Tile> + kRowsOfB<Tile>)*kStepBytes;

// A warp has 16 rows of each block of 64. Of every 8 columns, a thread has columns 2q and 2q + 1 in
// rows g and g + 8, where its lane is 4g + q.
template <class Tile>
using Sums = Sum<Tile>[kBlocks<Tile>][Tile::kColumns / 2];

struct Corner {
  int batch, row, column;
};

// Where the windows of a run of columns begin, in a grouped or a transposed convolution.
struct PartOrigin {
  int channel;
  Extents shift;
};

template <class Tile>
inline PartOrigin OriginOfPart(Corner corner) {
  if constexpr (requires { Tile::OriginOf(0); }) return Tile::OriginOf(corner.column);
  return {};
}

// The first output of a tile that has patches.
struct Cells {
  u32 plane, top, left;
};

template <class Tile>
inline Cells CellsOf(const Problem& problem, Corner corner) {
  const u32 line = corner.batch / problem.image.across;
  return {line / problem.image.down, line % problem.image.down * Tile::kCellsDown,
          corner.batch % problem.image.across * Tile::kCellsAcross};
}

// Of the result, counted through the batch. One that does not exist has the number of one that
// does.
struct ResultRow {
  int number;
  bool exists;
};

template <class Tile>
inline ResultRow RowAt(const Problem& problem, Corner corner, int down) {
  const int row = corner.row + down;
  if constexpr (kHasPatches<Tile>) {
    const Image& image = problem.image;
    const auto [plane, top, left] = CellsOf<Tile>(problem, corner);
    const u32 y = u32(row) / Tile::kPatchWidth, x = u32(row) % Tile::kPatchWidth;
    const bool exists = y < min(u32{Tile::kCellsDown}, image.height - top) &&
                        x < min(u32{Tile::kCellsAcross}, image.width - left);
    return {
        int((plane * image.height + top) * image.width + left + (exists ? y * image.width + x : 0)),
        exists};
  } else {
    return {corner.batch * problem.m + min(row, problem.m - 1), row < problem.m};
  }
}

// Tiles that run at the same time lie in a band of rows, so that they share operands in L2.
template <int kRows, int kColumns, bool kIsRowMajor = false>
struct TileOrder {
  static constexpr u32 kBand = kIsRowMajor ? 1 : 2048 / kRows;
  u32 batch, down, across, count;
  bool is_backward;

  explicit TileOrder(const Problem& problem)
      : batch(problem.batch),
        down(CeilDiv(problem.m, kRows)),
        across(CeilDiv(problem.n, kColumns)),
        count(down * across * batch),
        is_backward(problem.is_backward) {}

  Corner operator[](u32 tile) const {
    const u32 in_matrix = tile % (down * across);
    const u32 top = in_matrix / (kBand * across) * kBand;
    const u32 height = min(kBand, down - top);
    const u32 in_band = in_matrix - top * across;
    const u32 matrix = tile / (down * across), row = top + in_band % height;
    return {int(is_backward ? batch - 1 - matrix : matrix),
            int(is_backward ? down - 1 - row : row) * kRows, int(in_band / height) * kColumns};
  }
};

inline u32 SharedAddress(const void* shared) { return __cvta_generic_to_shared(shared); }

// Where 16 bytes of a row lie in a stage. This is TMA's and wgmma's 128-byte swizzle.
inline int Swizzled(int row, int vector) { return row * kStepBytes + (vector ^ row % 8) * 16; }

// The slices of A and of B whose products make up one step.
template <class Tile, class Multiply>
inline void ForEachSlicePair(Multiply multiply) {
  if constexpr (Tile::kOperands == Operands::kSplit) {
#pragma unroll
    for (int high = 0; high < 2; ++high) {
      multiply(high + 2, high, high == 0);
      multiply(high, high + 2, false);
    }
    multiply(0, 0, false);
    multiply(1, 1, false);
  } else {
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) multiply(slice, slice, slice == 0);
  }
}

template <class Tile, class Visit>
inline void ForEachSum(Visit visit) {
#pragma unroll
  for (int block = 0; block < kBlocks<Tile>; ++block) {
#pragma unroll
    for (int i = 0; i < Tile::kColumns / 2; ++i) visit(block, i);
  }
}

// Every thread of the block calls this, and all blocks get the same answer.
template <class Tile>
inline bool NeedsPlainFp32(const Problem& problem) {
  if constexpr (Tile::kOperands != Operands::kSplit) return false;
  const int rows = problem.m * (problem.a_has_batch ? problem.batch : 1);
  bool found = false;
#pragma unroll 8
  for (int row = threadIdx.x; row < rows; row += blockDim.x) found |= isnan(problem.a_units[row]);
  return __syncthreads_or(found);
}

// One step of unsplit fp32 operands, without tensor cores. `a` is the warp's first row.
template <class Tile>
inline void MultiplyPlainly(const u8* a, const u8* b, Sums<Tile>& sums) {
  const int lane = threadIdx.x % 32;
  const auto load = [](const u8* rows, int row, int vector) {
    return *reinterpret_cast<const float4*>(rows + Swizzled(row, vector));
  };
#pragma unroll 1
  for (int vector = 0; vector < kStepBytes / 16; ++vector) {
    ForEachSum<Tile>([&](int block, int i) {
      const float4 x = load(a + (block * 64 + i / 2 % 2 * 8) * kStepBytes, lane / 4, vector);
      const float4 w = load(b + i / 4 * 8 * kStepBytes, lane % 4 * 2 + i % 2, vector);
      f32& sum = sums[block][i];
      sum = fma(x.w, w.w, fma(x.z, w.z, fma(x.y, w.y, fma(x.x, w.x, sum))));
    });
  }
}

// The same with B times `b_unit`, for a rare step inside a loop that has no registers to spare.
template <class Tile>
inline void MultiplyPlainlyByScalars(const u8* a, const u8* b, Sums<Tile>& sums, f32 b_unit) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int k = 0; k < kStepBytes / 4; ++k) {
    const auto load = [k](const u8* rows, int row) {
      return *reinterpret_cast<const volatile f32*>(rows + Swizzled(row, k / 4) + k % 4 * 4);
    };
    ForEachSum<Tile>([&](int block, int i) {
      const f32 x = load(a + (block * 64 + i / 2 % 2 * 8) * kStepBytes, lane / 4);
      const f32 w = load(b + i / 4 * 8 * kStepBytes, lane % 4 * 2 + i % 2);
      sums[block][i] = fma(x, w * b_unit, sums[block][i]);
    });
  }
}

// `corner` is the warp's.
template <class Tile>
inline void Unscale(const Problem& problem, Corner corner, Sums<Tile>& sums) {
  const int lane = threadIdx.x % 32;
  const f32* a_units = problem.a_units + (problem.a_has_batch ? corner.batch * problem.m : 0);
  const f32* b_units = problem.b_units + (problem.b_has_batch ? corner.batch * problem.n : 0);
  ForEachSum<Tile>([&](int block, int i) {
    const int row = corner.row + block * 64 + i / 2 % 2 * 8 + lane / 4;
    const int column = corner.column + i / 4 * 8 + lane % 4 * 2 + i % 2;
    sums[block][i] = sums[block][i] * __ldg(a_units + min(row, problem.m - 1)) *
                     __ldg(b_units + min(column, problem.n - 1));
  });
}

// They may follow from whatever was in shared memory.
template <class Tile>
inline void ClearSpareRows(const Problem& problem, Corner corner, Sums<Tile>& sums) {
  ForEachSum<Tile>([&](int block, int i) {
    if (!RowAt<Tile>(problem, corner, block * 64 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4).exists)
      sums[block][i] = 0;
  });
}

// Before the epilogue, generated code may replace each run of kTransformWidth sums by a function of
// them. A thread has only a quarter of a run, which is enough for a rotary embedding. Calls
// transform(those sums, row, run, the thread's pair among every 8 columns).
template <class Tile, class Transform>
inline void TransformFragments(const Problem& problem, Corner corner, Sums<Tile>& sums,
                               Transform transform) {
  if constexpr (Tile::kTransformWidth > 0) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int number = 0; number < kBlocks<Tile> * 2; ++number) {
      const ResultRow row =
          RowAt<Tile>(problem, corner, number / 2 * 64 + number % 2 * 8 + lane / 4);
#pragma unroll
      for (int left = 0; left < Tile::kColumns; left += Tile::kTransformWidth) {
        const auto sum = [&](int i) -> f32& {
          return sums[number / 2][left / 2 + i / 2 * 4 + number % 2 * 2 + i % 2];
        };
        f32 own[Tile::kTransformWidth / 4];
#pragma unroll
        for (int i = 0; i < Tile::kTransformWidth / 4; ++i) own[i] = sum(i);
        transform(own, row.number,
                  u32(min(corner.column + left, problem.n - 1)) / Tile::kTransformWidth, lane % 4);
#pragma unroll
        for (int i = 0; i < Tile::kTransformWidth / 4; ++i) sum(i) = own[i];
      }
    }
  }
}

// An epilogue has too few threads to hide the latency of memory, so what it will read is fetched
// while the last steps run. `corner` is the warp's.
template <class Tile, class T>
inline void PrefetchRow(const T* row, const Problem& problem, Corner corner) {
  static_assert(Tile::kColumns * sizeof(T) <= 32 * 64);
  const int column = threadIdx.x % 32 * 64 / sizeof(T);
  if (column < Tile::kColumns && corner.column + column < problem.n)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(row + corner.column + column));
}

// Of an input with `each` elements for a row, or with 0 for all.
template <class Tile, class T>
inline void PrefetchColumn(const T* first, int each, const Problem& problem, Corner corner) {
  const int lane = threadIdx.x % 32;
  const ResultRow row = RowAt<Tile>(problem, corner, lane / 16 % kBlocks<Tile> * 64 + lane % 16);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(first + i64{row.number} * each));
}

template <class Tile, class T>
inline void PrefetchTile(const T* result_sized, i64 pitch, const Problem& problem, Corner corner) {
  constexpr int kPerLine = 128 / sizeof(T);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int block = 0; block < kBlocks<Tile>; ++block) {
    const ResultRow row = RowAt<Tile>(problem, corner, block * 64 + lane / 2);
    const T* first = result_sized + row.number * pitch + corner.column;
    for (int column = lane % 2 * kPerLine; column < Tile::kColumns; column += 2 * kPerLine) {
      if (!row.exists || corner.column + column >= problem.n) continue;
      if constexpr (Tile::kIsLight) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(first + column));
      } else {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + column));
      }
    }
  }
}

// A warp's sums pass through shared memory a piece at a time. So the epilogue sees neighbouring
// columns, and its code appears once, however large the tile is.
inline constexpr int kPieceRows = 8;
inline constexpr int kPieceColumns = 64;
inline constexpr int kPiecePitch = kPieceColumns + 8;
inline constexpr int kPieceBytes = kPieceRows * kPiecePitch * sizeof(f32);

template <class Tile>
inline void StagePiece(const Sums<Tile>& sums, int wanted, Sum<Tile>* piece) {
  constexpr int kAcross = CeilDiv(Tile::kColumns, kPieceColumns);
  const int lane = threadIdx.x % 32;
  auto* pairs = reinterpret_cast<uint2*>(piece + lane / 4 * kPiecePitch) + lane % 4;
#pragma unroll
  for (int number = 0; number < kBlocks<Tile> * kAcross * 2; ++number) {
    if (number != wanted) continue;
#pragma unroll
    for (int j = 0; j < kPieceColumns / 8; ++j) {
      const int i = (number / 2 % kAcross * kPieceColumns / 8 + j) * 4 + number % 2 * 2;
      const auto& block = sums[number / 2 / kAcross];
      if (i < Tile::kColumns / 2)
        pairs[j * 4] = {BitCast<u32>(block[i]), BitCast<u32>(block[i + 1])};
    }
  }
}

// Calls epilogue(first sum, row, subtile, lane, in_range), with the row counted through the batch
// and the subtile along the row. Threads beyond the result get its last row or subtile, because
// they must still take part in the epilogue's shuffles.
template <class Tile, class Epilogue>
inline void Finish(const Problem& problem, Corner corner, const Sums<Tile>& sums, Sum<Tile>* piece,
                   Epilogue epilogue) {
  constexpr int kAcross = CeilDiv(Tile::kColumns, kPieceColumns);
  constexpr int kPasses = kPieceRows * kPieceColumns / Tile::kSubtile * Tile::kLanes / 32;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int number = 0; number < kBlocks<Tile> * kAcross * 2; ++number) {
    const int top = number / 2 / kAcross * 64 + number % 2 * kPieceRows;
    const int left = number / 2 % kAcross * kPieceColumns;
    if (corner.row + top >= problem.m || corner.column + left >= problem.n) continue;
    __syncwarp();
    StagePiece<Tile>(sums, number, piece);
    __syncwarp();
#pragma unroll 4
    for (int pass = 0; pass < kPasses; ++pass) {
      const u32 first = u32(pass * 32 + lane) / Tile::kLanes * Tile::kSubtile;
      const int down = first / kPieceColumns;
      const int across = first % kPieceColumns;
      const int column = corner.column + left + across;
      const ResultRow row = RowAt<Tile>(problem, corner, top + down);
      epilogue(piece + down * kPiecePitch + across, row.number,
               u32(min(column, problem.n - 1)) / Tile::kSubtile, lane % Tile::kLanes,
               row.exists && column < problem.n && left + across < Tile::kColumns);
    }
  }
}
