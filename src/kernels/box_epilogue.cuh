// An epilogue with one result, element for element, runs on the sums where they lie. Each warp
// collects the result in boxes of 16 rows of 128 bytes, which TMA stores while the next tile runs.
//
// `Tile` also has:
//   Result     The result's type.
//   kBoxes     How many each warp has in shared memory.
//   kIsRagged  Tiles reach beyond the last column.
#pragma once

#include "hopper.cuh"

inline constexpr int kBoxBytes = 16 * kStepBytes;

// compute(first sum, second sum, row, pair of columns, give) calls give(first, second).
template <class Compute>
struct BoxEpilogue {
  const TensorMap& result;
  Compute compute;
};
template <class Compute>
BoxEpilogue(const TensorMap&, Compute) -> BoxEpilogue<Compute>;

// `values` lie as sums do.
template <class T, int kCount>
inline void FillBox(const f32 (&values)[kCount], u8* box) {
  const int lane = threadIdx.x % 32;
  if constexpr (kIsHalf<T>) {
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const auto pair = [&](int at) { return NarrowPair<T>(values[i + at], values[i + at + 1]); };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       SharedAddress(box + Swizzled(lane % 16, i / 4 + lane / 16))),
                   "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6))
                   : "memory");
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      u8* vector = box + Swizzled(i / 2 % 2 * 8 + lane / 4, i / 4 * 2 + lane % 4 / 2);
      reinterpret_cast<float2*>(vector)[lane % 2] = {values[i], values[i + 1]};
    }
  }
}

// `corner` is the warp's. Threads beyond the result compute its last row or pair, which TMA drops.
template <class Tile, class Epilogue>
inline void StoreBoxes(const Problem& problem, Corner corner, const Sums<Tile>& sums, u8* boxes,
                       u32& stored, const Epilogue& epilogue) {
  using Result = typename Tile::Result;
  constexpr int kWidth = kStepBytes / sizeof(Result);
  static_assert(Tile::kColumns >= kWidth);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int block = 0; block < kBlocks<Tile>; ++block) {
    const int top = corner.row + block * 64;
#pragma unroll
    for (int number = 0; number < CeilDiv(Tile::kColumns, kWidth); ++number) {
      // The last box may overlap the one before.
      const int left = min(number * kWidth, Tile::kColumns - kWidth);
      f32 values[kWidth / 2];
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        const int row = min(top + i / 2 % 2 * 8 + lane / 4, problem.m - 1);
        const int pair = (corner.column + left) / 2 + i / 4 * 4 + lane % 4;
        const f32* own = sums[block] + left / 2 + i;
        epilogue.compute(own[0], own[1], corner.batch * problem.m + row,
                         Tile::kIsRagged ? min(pair, problem.n / 2 - 1) : pair,
                         [&](auto first, auto second) {
                           values[i] = Widen(first);
                           values[i + 1] = Widen(second);
                         });
      }
      u8* box = boxes + stored++ % Tile::kBoxes * kBoxBytes;
      AwaitBoxes<Tile::kBoxes - 1>();
      __syncwarp();
      FillBox<Result>(values, box);
      PublishShared();
      __syncwarp();
      if (lane == 0) StoreBox(epilogue.result, corner.column + left, top, corner.batch, box);
    }
  }
}
