// A product by cp.async and mma.sync, for sm_80 and later. A block computes one tile.
#pragma once

#include "product.cuh"

#ifdef __CUDA_ARCH__

#include "tiles.cuh"

template <class Tile>
class PortableProduct {
 public:
  // `plain` holds the fp32 operands that split ones came from.
  template <class Epilogue>
  static void Run(const Problem& problem, OperandMatrices operands, OperandMatrices plain,
                  Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 shared[];
    const bool is_plain = NeedsPlainFp32<Tile>(problem);
    Corner corner = TileOrder<Tile::kRows, Tile::kColumns>(problem)[blockIdx.x];
    const int warp = threadIdx.x / 32;
    const int first_row = warp / 4 * kBlocks<Tile> * 64 + warp % 4 * 16;
    const PortableProduct product{problem, is_plain ? plain : operands, corner, shared};

    Sums<Tile> sums = {};
    if (is_plain) {
      product.Accumulate(first_row, sums, MultiplyPlainly<Tile>);
    } else {
      product.Accumulate(first_row, sums, MultiplyStage);
    }
    corner.row += first_row;
    if (kIsSplit && !is_plain) Unscale<Tile>(problem, corner, sums);
    __syncthreads();
    Finish<Tile>(problem, corner, sums, reinterpret_cast<f32*>(shared + warp * kPieceBytes),
                 epilogue);
  }

 private:
  static constexpr int kThreads = 128 * Tile::kGroups;
  static constexpr bool kIsSplit = Tile::kOperands == Operands::kSplit;
  static_assert(Tile::kStages * kStageBytes<Tile> <= Tile::kSharedBytes &&
                kThreads / 32 * kPieceBytes <= Tile::kSharedBytes);

  PortableProduct(const Problem& problem, OperandMatrices operands, Corner corner, u8* shared)
      : problem_(problem), operands_(operands), corner_(corner), shared_(shared) {}

  // What lies beyond the matrix becomes zeros.
  template <int kCount>
  void LoadRows(const Matrix& matrix, int first, int rows, int step, u8* to) const {
    const int vector = threadIdx.x % 8;
    const int offset = step * kStepBytes + vector * 16;
#pragma unroll
    for (int pass = 0; pass < kCount * 8 / kThreads; ++pass) {
      const int row = (pass * kThreads + threadIdx.x) / 8;
      const bool inside = first + row < rows && offset < matrix.row_bytes;
      const i64 from = corner_.batch * matrix.batch_stride + (first + row) * matrix.pitch + offset;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       SharedAddress(to + Swizzled(row, vector))),
                   "l"(matrix.data + (inside ? from : 0)), "r"(inside ? 16 : 0)
                   : "memory");
    }
  }

  u8* Stage(int step) const { return shared_ + u32(step) % Tile::kStages * kStageBytes<Tile>; }

  void LoadStage(int step) const {
    if (step < problem_.steps) {
      u8* stage = Stage(step);
      LoadRows<Tile::kRows>(operands_.a, corner_.row, problem_.m, step, stage);
      LoadRows<Tile::kColumns>(operands_.b, corner_.column, problem_.n, step,
                               stage + Tile::kRows * kStepBytes);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  template <class Multiply>
  void Accumulate(int first_row, Sums<Tile>& sums, Multiply multiply) const {
#pragma unroll
    for (int step = 0; step < Tile::kStages - 1; ++step) LoadStage(step);
    Sums<Tile> part = {};
#pragma unroll 1
    for (int step = 0; step < problem_.steps; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(Tile::kStages - 2) : "memory");
      __syncthreads();
      LoadStage(step + Tile::kStages - 1);
      const u8* stage = Stage(step);
      multiply(stage + first_row * kStepBytes, stage + Tile::kRows * kStepBytes,
               kIsSplit ? part : sums);
      if (kIsSplit && ((step + 1) % kStepsPerPromotion == 0 || step + 1 == problem_.steps)) {
        ForEachSum<Tile>([&](int block, int i) {
          sums[block][i] += part[block][i];
          part[block][i] = 0;
        });
      }
    }
  }

  // One slice of 16 rows. Registers 0 and 2 hold the first 8 rows.
  static void LoadFragment(const u8* rows, int slice, u32 (&fragment)[4]) {
    const int lane = threadIdx.x % 32;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(SharedAddress(rows + Swizzled(lane % 16, slice * 2 + lane / 16))));
    if constexpr (Tile::kOperands == Operands::kTf32) {
#pragma unroll
      for (u32& bits : fragment)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(BitCast<f32>(bits)));
    }
  }

#define OPFUSE_MMA(shape, type)                                              \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second))

  static void Mma(const u32 (&a)[4], u32 b_first, u32 b_second, f32* sums) {
    if constexpr (Tile::kOperands == Operands::kTf32) {
      OPFUSE_MMA("m16n8k8", "tf32");
    } else if constexpr (Tile::kOperands == Operands::kBf16) {
      OPFUSE_MMA("m16n8k16", "bf16");
    } else {
      OPFUSE_MMA("m16n8k16", "f16");
    }
  }

#undef OPFUSE_MMA

  static void MultiplyStage(const u8* a, const u8* b, Sums<Tile>& sums) {
    ForEachSlicePair<Tile>([&](int a_slice, int b_slice, bool /*is_first*/) {
      u32 rows[kBlocks<Tile>][4];
#pragma unroll
      for (int block = 0; block < kBlocks<Tile>; ++block)
        LoadFragment(a + block * 64 * kStepBytes, a_slice, rows[block]);
#pragma unroll
      for (int column = 0; column < Tile::kColumns; column += 16) {
        u32 columns[4];
        LoadFragment(b + column * kStepBytes, b_slice, columns);
#pragma unroll
        for (int block = 0; block < kBlocks<Tile>; ++block) {
          Mma(rows[block], columns[0], columns[2], sums[block] + column / 2);
          Mma(rows[block], columns[1], columns[3], sums[block] + column / 2 + 4);
        }
      }
    });
  }

  const Problem& problem_;
  const OperandMatrices operands_;
  const Corner corner_;
  u8* const shared_;
};

#endif
