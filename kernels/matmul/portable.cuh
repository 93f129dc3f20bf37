// A matmul by cp.async and mma.sync, for sm_80 and later. A block computes one tile.
#pragma once

#include "matmul/problem.cuh"

#ifdef __CUDA_ARCH__

#include "common/ampere.cuh"

template <class Tile>
class PortableGemm {
 public:
  // `plain` holds the fp32 operands that split ones came from.
  template <class Transform, class Epilogue>
  static void Run(const Problem& problem, OperandMatrices operands, OperandMatrices plain,
                  Transform transform, Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 shared[];
    const bool is_plain = NeedsPlainFp32<Tile>(problem);
    Corner corner = TileOrder<Tile::kRows, Tile::kColumns>(problem)[blockIdx.x];
    const int warp = threadIdx.x / 32;
    const int first_row = warp / 4 * kBlocks<Tile> * 64 + warp % 4 * 16;
    const PortableGemm gemm{problem, is_plain ? plain : operands, corner, shared};

    Sums<Tile> sums = {};
    corner.row += first_row;
    if (!is_plain) gemm.Accumulate(first_row, sums, MultiplyStage);
    if constexpr (kIsSplit) {
      if (is_plain) {
        gemm.Accumulate(first_row, sums, [](const u8* a, const u8* b, Sums<Tile>& part) {
          MultiplyPlainly<Tile>(a, b, part);
        });
      } else {
        Unscale<Tile>(problem, corner, sums);
      }
    }
    TransformFragments<Tile>(problem, corner, sums, transform);
    __syncthreads();
    Finish<Tile>(problem, corner, sums, reinterpret_cast<Sum<Tile>*>(shared + warp * kPieceBytes),
                 epilogue);
  }

 private:
  static constexpr int kThreads = 128 * Tile::kGroups;
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;
  static_assert(Tile::kStages * kStageBytes<Tile> <= Tile::kSharedBytes &&
                kThreads / 32 * kPieceBytes <= Tile::kSharedBytes);

  PortableGemm(const Problem& problem, OperandMatrices operands, Corner corner, u8* shared)
      : problem_(problem), operands_(operands), corner_(corner), shared_(shared) {}

  u8* Stage(int step) const { return shared_ + u32(step) % Tile::kStages * kStageBytes<Tile>; }

  void LoadStage(int step) const {
    if (step < problem_.steps) {
      u8* stage = Stage(step);
      CopyRows<Tile::kRows, kThreads>(operands_.a, corner_.batch, corner_.row, problem_.m,
                                      step * kStepBytes, stage);
      CopyRows<Tile::kColumns, kThreads>(operands_.b, problem_.MatrixOfB(corner_.batch),
                                         corner_.column, problem_.n, step * kStepBytes,
                                         stage + Tile::kRows * kStepBytes);
    }
    CommitCopies();
  }

  template <class Multiply>
  void Accumulate(int first_row, Sums<Tile>& sums, Multiply multiply) const {
#pragma unroll
    for (int step = 0; step < Tile::kStages - 1; ++step) LoadStage(step);
    Sums<Tile> part = {};
#pragma unroll 1
    for (int step = 0; step < problem_.steps; ++step) {
      AwaitCopies<Tile::kStages - 2>();
      __syncthreads();
      LoadStage(step + Tile::kStages - 1);
      const u8* stage = Stage(step);
      multiply(stage + first_row * kStepBytes, stage + Tile::kRows * kStepBytes,
               kIsSplit ? part : sums);
      if (kIsSplit && ((step + 1) % kStepsPerPromotion<Tile> == 0 || step + 1 == problem_.steps)) {
        ForEachSum<Tile>([&](int block, int i) {
          sums[block][i] += part[block][i];
          part[block][i] = 0;
        });
      }
    }
  }

  // One slice of 16 rows.
  static void LoadSlice(const u8* rows, int slice, u32 (&fragment)[4]) {
    const int lane = threadIdx.x % 32;
    LoadFragment(rows + Swizzled(lane % 16, slice * 2 + lane / 16), fragment);
    if constexpr (Tile::kOperands == Operands::kTf32) {
#pragma unroll
      for (u32& bits : fragment) bits = BitCast<u32>(RoundToTf32(BitCast<f32>(bits)));
    }
  }

  static void MultiplyStage(const u8* a, const u8* b, Sums<Tile>& sums) {
    ForEachSlicePair<Tile>([&](int a_slice, int b_slice, bool /*is_first*/) {
      u32 rows[kBlocks<Tile>][4];
#pragma unroll
      for (int block = 0; block < kBlocks<Tile>; ++block)
        LoadSlice(a + block * 64 * kStepBytes, a_slice, rows[block]);
#pragma unroll
      for (int column = 0; column < Tile::kColumns; column += 16) {
        u32 columns[4];
        LoadSlice(b + column * kStepBytes, b_slice, columns);
#pragma unroll
        for (int block = 0; block < kBlocks<Tile>; ++block)
          Mma<Tile::kOperands>(rows[block], columns, sums[block] + column / 2);
      }
    });
  }

  const Problem& problem_;
  const OperandMatrices operands_;
  const Corner corner_;
  u8* const shared_;
};

#endif
