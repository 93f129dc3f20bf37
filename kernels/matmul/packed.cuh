// A matmul of few fp16 rows by weights of 4 or 8 bits, which stay packed up to the registers. The
// weights are mma.sync's first operand, since a thread computes that one and may so put it in any
// order. A block takes one tile, and its warps share out the columns and the two halves of a step.
//
// `Tile` has kRows, kColumns, kStages, kSharedBytes and the epilogue's members of tiles.cuh, and:
//   kBits          Of a code. scalar/packed.cuh has their order in a word.
//   kBlock         The codes that share a scale, of which a row has kBlocksInRow.
//   kWarpColumns   16 or 32.
//   kHasWeights    No earlier kernel writes them.
#pragma once

#include "matmul/problem.cuh"
#include "scalar/packed.cuh"

// Whole numbers, one for each scale.
struct ZeroPoints {
  const u8* each;
  u32 operator[](i64 block) const { return each[block]; }
};
template <u32 kValue>
struct CommonZeroPoint {
  u32 operator[](i64 /*block*/) const { return kValue; }
};

#ifdef __CUDA_ARCH__

#include "common/ampere.cuh"
#include "common/launch.cuh"

template <class Tile>
class PackedGemm {
 public:
  template <class Zeros, class Transform, class Epilogue>
  static void Run(const Problem& problem, OperandMatrices operands, const f16* scales, Zeros zeros,
                  Transform transform, Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 shared[];
    const u32 down = CeilDiv(problem.m, Tile::kRows);
    const PackedGemm gemm{
        problem, operands,
        Corner{0, int(blockIdx.x % down) * Tile::kRows, int(blockIdx.x / down) * Tile::kColumns},
        shared};
    Fragments sums = {};
    gemm.Accumulate(scales, zeros, sums);
    __syncthreads();
    gemm.Collect(sums);
    gemm.TransformRuns(transform);
    gemm.FinishSubtiles(epilogue);
  }

  const Problem& problem;
  const OperandMatrices operands;
  const Corner corner;
  u8* const shared;

 private:
  static constexpr int kWarpsAcross = Tile::kColumns / Tile::kWarpColumns;
  static constexpr int kThreads = 2 * 32 * kWarpsAcross;
  // A thread decodes one vector of 16 bytes from each of these columns in a step.
  static constexpr int kOwnColumns = Tile::kWarpColumns / 8;
  static constexpr int kVectorCodes = 128 / Tile::kBits;
  static constexpr int kVectorBlocks =
      Tile::kBlock < kVectorCodes ? kVectorCodes / Tile::kBlock : 1;
  static constexpr int kRowBytes = kStepBytes * 16 / Tile::kBits;  // Of A, in a stage.
  static constexpr int kWeightsBytes = Tile::kColumns * kStepBytes;
  static constexpr int kStageBytes = kWeightsBytes + Tile::kRows * kRowBytes;
  static constexpr int kPitch = Tile::kColumns + 4;
  static_assert(Tile::kStages * kStageBytes <= Tile::kSharedBytes &&
                Tile::kRows * kPitch * 4 <= Tile::kSharedBytes);

  using Fragments = f32[kOwnColumns / 2][Tile::kRows / 8][4];
  struct Block {
    u32 scale, zero_point;
  };
  using Blocks = Block[kOwnColumns][kVectorBlocks];

  static u32 Half() { return threadIdx.x / 32 / kWarpsAcross; }
  static u32 OwnVector() { return Half() * 4 + threadIdx.x % 4; }
  static u32 OwnColumn(int i) {
    return threadIdx.x / 32 % kWarpsAcross * Tile::kWarpColumns + i * 8 + threadIdx.x % 32 / 4;
  }

  // Eight threads that read at once, from two rows, then meet in no bank.
  static u32 CodesAt(u32 column, u32 vector) {
    return column * kStepBytes + (vector ^ column % 2 * 4) * 16;
  }
  static u32 InputsAt(u32 row, u32 vector) {
    return kWeightsBytes + row * kRowBytes + (vector ^ row % 2 ^ vector >> 2 & 2) * 16;
  }

  u8* Stage(int step) const { return shared + u32(step) % Tile::kStages * kStageBytes; }

  template <int kCount, int kBytes, class Place>
  void CopyStep(const Matrix& matrix, int first, int count, int step, Place place) const {
    constexpr int kAcross = kBytes / 16;
    const u32 vector = threadIdx.x % kAcross;
    const int offset = step * kBytes + vector * 16;
    if (step >= problem.steps) return;
#pragma unroll
    for (int above = 0; above < kCount; above += kThreads / kAcross) {
      const int row = above + threadIdx.x / kAcross;
      if (kCount < kThreads / kAcross && row >= kCount) break;
      const bool inside = first + row < count && offset < matrix.row_bytes;
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                       SharedAddress(Stage(step) + place(row, vector))),
                   "l"(matrix.data + (inside ? (first + row) * matrix.pitch + offset : 0)),
                   "r"(inside ? 16 : 0)
                   : "memory");
    }
  }
  void CopyCodes(int step) const {
    CopyStep<Tile::kColumns, kStepBytes>(operands.b, corner.column, problem.n, step, CodesAt);
  }
  void CopyInputs(int step) const {
    CopyStep<Tile::kRows, kRowBytes>(operands.a, corner.row, problem.m, step, InputsAt);
    CommitCopies();
  }

  // Beyond the matrix they are its last, and meet only zeros.
  template <class Zeros>
  void LoadBlocks(const f16* scales, Zeros zeros, int step, Blocks& blocks) const {
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      const i64 row =
          i64{min(corner.column + int(OwnColumn(i)), problem.n - 1)} * Tile::kBlocksInRow;
#pragma unroll
      for (int j = 0; j < kVectorBlocks; ++j) {
        const u32 block = min((step * 8 + OwnVector()) * kVectorCodes / Tile::kBlock + j,
                              u32{Tile::kBlocksInRow - 1});
        asm volatile("ld.global.L2::128B.u16 %0, [%1];"
                     : "=r"(blocks[i][j].scale)
                     : "l"(scales + row + block));
        blocks[i][j].zero_point = zeros[row + block];
      }
    }
  }

  // Eight codes, in pairs. Each first becomes the last bits of 1024, or of 64 if it is 4 bits up.
  static void Decode(const uint4& vector, int run, Block block, u32 (&pairs)[4]) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_up = Tile::kBits == 4 && i % 2 == 1;
      const u32 base = is_up ? 0x54005400 : 0x64006400;
      u32 based;
      if constexpr (Tile::kBits == 4) {
        asm("lop3.b32 %0, %1, %2, %3, 0xea;"
            : "=r"(based)
            : "r"(words[run] >> i / 2 * 8), "r"(is_up ? 0x00f000f0 : 0x000f000f), "r"(base));
      } else {
        based = __byte_perm(words[run * 2 + i / 2], base, i % 2 == 0 ? 0x5150 : 0x5352);
      }
      asm("{ .reg .b32 steps; sub.rn.f16x2 steps, %1, %2; mul.rn.f16x2 %0, steps, %3; }"
          : "=r"(pairs[i])
          : "r"(based), "r"(base + block.zero_point * (is_up ? 0x100010 : 0x10001)),
            "r"(__byte_perm(block.scale, 0, 0x1010)));
    }
  }

  static void Mma(u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, f32 (&sums)[4]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  }

  static void MultiplyStage(const u8* stage, const Blocks& blocks, Fragments& sums) {
    constexpr int kRuns = kVectorCodes / 8;
    const auto at = [&](u32 byte) { return *reinterpret_cast<const uint4*>(stage + byte); };
    uint4 codes[kOwnColumns];
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) codes[i] = at(CodesAt(OwnColumn(i), OwnVector()));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      u32 weights[kOwnColumns][4];
#pragma unroll
      for (int i = 0; i < kOwnColumns; ++i)
        Decode(codes[i], run, blocks[i][run * kVectorBlocks / kRuns], weights[i]);
#pragma unroll
      for (int rows = 0; rows < Tile::kRows / 8; ++rows) {
        const uint4 x = at(InputsAt(rows * 8 + threadIdx.x % 32 / 4, OwnVector() * kRuns + run));
#pragma unroll
        for (int i = 0; i < kOwnColumns; i += 2) {
          const auto &upper = weights[i], &lower = weights[i + 1];
          Mma(upper[0], lower[0], upper[1], lower[1], x.x, x.y, sums[i / 2][rows]);
          Mma(upper[2], lower[2], upper[3], lower[3], x.z, x.w, sums[i / 2][rows]);
        }
      }
    }
  }

  template <class Zeros>
  void Accumulate(const f16* scales, Zeros zeros, Fragments& sums) const {
    Blocks blocks, next;
    if constexpr (!Tile::kHasWeights) AwaitEarlierKernels();
#pragma unroll
    for (int step = 0; step < Tile::kStages - 1; ++step) CopyCodes(step);
    LoadBlocks(scales, zeros, 0, next);
    if constexpr (Tile::kHasWeights) AwaitEarlierKernels();
#pragma unroll
    for (int step = 0; step < Tile::kStages - 1; ++step) CopyInputs(step);
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step) {
      memcpy(blocks, next, sizeof(Blocks));
      LoadBlocks(scales, zeros, step + 1, next);
      AwaitCopies<Tile::kStages - 2>();
      __syncthreads();
      CopyCodes(step + Tile::kStages - 1);
      CopyInputs(step + Tile::kStages - 1);
      MultiplyStage(Stage(step), blocks, sums);
    }
  }

  f32* RowOfSums(u32 row) const { return reinterpret_cast<f32*>(shared) + row * kPitch; }

  // Adds the two halves, row by row in shared memory.
  void Collect(const Fragments& sums) const {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kOwnColumns * Tile::kRows / 4 && Half() == half; ++i) {
        const int column = i / (Tile::kRows / 4), rows = i / 2 % (Tile::kRows / 8);
        f32& total = RowOfSums(rows * 8 + threadIdx.x % 4 * 2 + i % 2)[OwnColumn(column)];
        total = sums[column / 2][rows][column % 2 * 2 + i % 2] + (half == 0 ? 0 : total);
      }
      __syncthreads();
    }
  }

  // As TransformFragments does.
  template <class Transform>
  void TransformRuns(Transform transform) const {
    if constexpr (constexpr int kWidth = Tile::kTransformWidth; kWidth > 0) {
      constexpr int kAcross = Tile::kColumns / kWidth;
      for (u32 item = threadIdx.x; item < Tile::kRows * kAcross * 4; item += kThreads) {
        const int row = item / 4 / kAcross, left = item / 4 % kAcross * kWidth;
        if (corner.row + row >= problem.m || corner.column + left >= problem.n) continue;
        f32* const first = RowOfSums(row) + left + item % 4 * 2;
        f32 own[kWidth / 4];
#pragma unroll
        for (int i = 0; i < kWidth / 4; ++i) own[i] = first[i / 2 * 8 + i % 2];
        transform(own, corner.row + row, u32(corner.column + left) / kWidth, item % 4);
#pragma unroll
        for (int i = 0; i < kWidth / 4; ++i) first[i / 2 * 8 + i % 2] = own[i];
      }
      __syncthreads();
    }
  }

  // As Finish does.
  template <class Epilogue>
  void FinishSubtiles(Epilogue epilogue) const {
    constexpr int kItems = Tile::kRows * Tile::kColumns / Tile::kSubtile * Tile::kLanes;
    static_assert(kItems % 32 == 0, "whole warps take part in an epilogue's shuffles");
#pragma unroll 2
    for (u32 item = threadIdx.x; item < kItems; item += kThreads) {
      const u32 first = item / Tile::kLanes * Tile::kSubtile;
      const int row = corner.row + first / Tile::kColumns;
      const int column = corner.column + first % Tile::kColumns;
      epilogue(RowOfSums(first / Tile::kColumns) + first % Tile::kColumns, min(row, problem.m - 1),
               u32(min(column, problem.n - 1)) / Tile::kSubtile, item % Tile::kLanes,
               row < problem.m && column < problem.n);
    }
  }
};

#endif
