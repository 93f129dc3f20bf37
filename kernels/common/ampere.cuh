// The instructions of sm_80 and later: cp.async, ldmatrix and mma.sync.
#pragma once

#include "matmul/tiles.cuh"

// 16 bytes, or zeros.
inline void CopyVector(u8* shared, const u8* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(exists ? 16 : 0)
               : "memory");
}

// One step of kCount rows, swizzled. What lies beyond the matrix becomes zeros.
template <int kCount, int kThreads>
inline void CopyRows(const Matrix& matrix, int batch, int first, int rows, int first_byte, u8* to) {
  const int vector = threadIdx.x % 8;
  const int offset = first_byte + vector * 16;
#pragma unroll
  for (int pass = 0; pass < CeilDiv(kCount * 8, kThreads); ++pass) {
    const int row = (pass * kThreads + threadIdx.x % kThreads) / 8;
    if (kCount * 8 % kThreads != 0 && row >= kCount) break;
    const bool inside = first + row < rows && offset < matrix.row_bytes;
    const i64 from = batch * matrix.batch_stride + (first + row) * matrix.pitch + offset;
    CopyVector(to + Swizzled(row, vector), matrix.data + (inside ? from : 0), inside);
  }
}

inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// 32 bytes of 16 rows. Lane l names half l / 16 of row l % 16. Registers 0 and 2 get the first 8.
inline void LoadFragment(const void* own, u32 (&fragment)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(SharedAddress(own)));
}

// The same, with each of the four 8 x 8 matrices of 16-bit numbers transposed.
inline void LoadTransposedFragment(const void* own, u32 (&fragment)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(SharedAddress(own)));
}

#define OPFUSE_MMA(shape, type)                                              \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[half + 2]))

// Adds the product of two fragments to 8 sums.
template <Operands kOperands>
inline void Mma(const u32 (&a)[4], const u32 (&b)[4], f32* sums) {
#pragma unroll
  for (int half = 0; half < 2; ++half, sums += 4) {
    if constexpr (kOperands == Operands::kTf32) {
      OPFUSE_MMA("m16n8k8", "tf32");
    } else if constexpr (kOperands == Operands::kBf16) {
      OPFUSE_MMA("m16n8k16", "bf16");
    } else {
      OPFUSE_MMA("m16n8k16", "f16");
    }
  }
}

#undef OPFUSE_MMA

#define OPFUSE_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                             \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[half + 2]))

template <Operands kOperands>
inline void Mma(const u32 (&a)[4], const u32 (&b)[4], i32* sums) {
#pragma unroll
  for (int half = 0; half < 2; ++half, sums += 4) {
    if constexpr (kOperands == Operands::kI8) {
      OPFUSE_MMA("s8");
    } else {
      OPFUSE_MMA("u8");
    }
  }
}

#undef OPFUSE_MMA
