// An epilogue with one result, element for element, runs on the sums where they lie. Each warp
// collects the result in boxes of 16 rows of 128 bytes, which TMA stores while the next tile runs.
// Narrow tiles, and those that no tile follows, store each pair of columns at once.
//
// `Tile` also has:
//   Result     The result's type.
//   kBoxes     How many each warp has in shared memory.
//   kSumsPerResult  1, or 2 where each 8 columns of the result follow from 16 sums.
//   kStagesResidual  TMA first fills the boxes with an input of the result's type and size.
//   kIsRagged  Tiles reach beyond the last column.
#pragma once

#include "common/ampere.cuh"
#include "common/hopper.cuh"

inline constexpr int kBoxBytes = 16 * kStepBytes;
template <class Tile>
inline constexpr int kResultColumns = Tile::kColumns / Tile::kSumsPerResult;

template <class T>
using Held = decltype(Widen(T{}));

// compute(the thread's sums from this pair's on, the residual's pair, row, pair of columns,
// whether those exist, give) calls give(first, second). `Target` is a tensor map, or for pairs a
// pointer.
template <class Target, class Compute>
struct BoxEpilogue {
  const Target& result;
  const Target& residual;
  Compute compute;
};
template <class Target, class Compute>
BoxEpilogue(const Target&, const Target&, Compute) -> BoxEpilogue<Target, Compute>;

// Sets `values`, which may hold the residual, to the results of `block`, from their column `left`
// in the tile on. Threads beyond the result compute its last row or pair.
template <class Tile, int kCount, class Epilogue>
inline void ComputePairs(const Problem& problem, Corner corner, const Sums<Tile>& sums, int block,
                         int left, const Epilogue& epilogue,
                         Held<typename Tile::Result> (&values)[kCount]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int row = corner.row + block * 64 + i / 2 % 2 * 8 + lane / 4;
    const int pair = (corner.column / Tile::kSumsPerResult + left) / 2 + i / 4 * 4 + lane % 4;
    const int pairs = problem.n / Tile::kSumsPerResult / 2;
    const Sum<Tile>* own = sums[block] + (left / 2 + i / 4 * 4) * Tile::kSumsPerResult + i % 4;
    epilogue.compute(own, values + i, corner.batch * problem.m + min(row, problem.m - 1),
                     Tile::kIsRagged ? min(pair, pairs - 1) : pair,
                     row < problem.m && (!Tile::kIsRagged || pair < pairs),
                     [&](auto first, auto second) {
                       values[i] = Widen(first);
                       values[i + 1] = Widen(second);
                     });
  }
}

template <class Tile, class Epilogue>
inline void StorePairs(const Problem& problem, Corner corner, const Sums<Tile>& sums,
                       const Epilogue& epilogue) {
  const int lane = threadIdx.x % 32;
  const int columns = problem.n / Tile::kSumsPerResult;
#pragma unroll
  for (int block = 0; block < kBlocks<Tile>; ++block) {
    Held<typename Tile::Result> values[kResultColumns<Tile> / 2];
    ComputePairs<Tile>(problem, corner, sums, block, 0, epilogue, values);
#pragma unroll
    for (int i = 0; i < kResultColumns<Tile> / 2; i += 2) {
      const int row = corner.row + block * 64 + i / 2 % 2 * 8 + lane / 4;
      const int column = corner.column / Tile::kSumsPerResult + i / 4 * 8 + lane % 4 * 2;
      if (row >= problem.m || (Tile::kIsRagged && column >= columns)) continue;
      Store(epilogue.result + (i64{corner.batch} * problem.m + row) * columns + column, values[i],
            values[i + 1]);
    }
  }
}

// The byte at which a thread's values `i` and `i + 1` lie.
template <class T>
inline int PairInBox(int i) {
  const u32 lane = threadIdx.x % 32;
  const u32 byte = (i / 4 * 8 + lane % 4 * 2) * sizeof(T);
  return Swizzled(i / 2 % 2 * 8 + lane / 4, byte / 16) + byte % 16;
}

// `values` lie as sums do.
template <class T, int kCount>
inline void FillBox(const Held<T> (&values)[kCount], u8* box) {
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
    for (int i = 0; i < kCount; i += 2)
      Store(reinterpret_cast<T*>(box + PairInBox<T>(i)), values[i], values[i + 1]);
  }
}

template <class T, int kCount>
inline void ReadBox(const u8* box, Held<T> (&values)[kCount]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; i += kIsHalf<T> ? 8 : 2) {
    if constexpr (kIsHalf<T>) {
      u32 pairs[4];
      LoadFragment(box + Swizzled(lane % 16, i / 4 + lane / 16), pairs);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i + j] = BitCast<Vector<T, 2>>(pairs[j / 2])[j % 2];
    } else {
      const Vector<T, 2> pair = Load<2>(reinterpret_cast<const T*>(box + PairInBox<T>(i)));
      values[i] = pair[0];
      values[i + 1] = pair[1];
    }
  }
}

// Through the next of the warp's `boxes`.
template <class T, int kBoxes, int kCount>
inline void SendBox(const Held<T> (&values)[kCount], u8* boxes, u32& stored, const TensorMap& map,
                    Corner to) {
  u8* box = boxes + stored++ % kBoxes * kBoxBytes;
  AwaitBoxes<kBoxes - 1>();
  __syncwarp();
  FillBox<T>(values, box);
  PublishShared();
  __syncwarp();
  if (threadIdx.x % 32 == 0) StoreBox(map, to.column, to.row, to.batch, box);
}

template <class Tile>
inline constexpr int kBoxWidth = kStepBytes / sizeof(typename Tile::Result);
template <class Tile>
inline constexpr int kBoxesAcross = CeilDiv(kResultColumns<Tile>, kBoxWidth<Tile>);

// Calls visit(number, block, first column in the tile, corner in the result). `corner` is the
// warp's.
template <class Tile, class Visit>
inline void ForEachBox(Corner corner, Visit visit) {
  static_assert(kResultColumns<Tile> >= kBoxWidth<Tile>);
#pragma unroll
  for (int number = 0; number < kBlocks<Tile> * kBoxesAcross<Tile>; ++number) {
    const int block = number / kBoxesAcross<Tile>;
    // The last box may overlap the one before.
    const int left =
        min(number % kBoxesAcross<Tile> * kBoxWidth<Tile>, kResultColumns<Tile> - kBoxWidth<Tile>);
    visit(
        number, block, left,
        Corner{corner.batch, corner.row + block * 64, corner.column / Tile::kSumsPerResult + left});
  }
}

template <class Tile>
inline void LoadResidual(const TensorMap& map, Corner corner, u8* boxes, Barrier& loaded) {
  static_assert(kBlocks<Tile> * kBoxesAcross<Tile> <= Tile::kBoxes);
  if (threadIdx.x % 32 == 0) {
    AwaitBoxes<0>();
    loaded.ArriveExpecting(kBlocks<Tile> * kBoxesAcross<Tile> * kBoxBytes);
    ForEachBox<Tile>(corner, [&](int number, int /*block*/, int /*left*/, Corner from) {
      LoadBox(map, from.column, from.row, from.batch, boxes + number * kBoxBytes, loaded,
              CachePolicy(false));
    });
  }
  __syncwarp();
}

// TMA drops what lies beyond the result.
template <class Tile, class Epilogue>
inline void StoreBoxes(const Problem& problem, Corner corner, const Sums<Tile>& sums, u8* boxes,
                       u32& stored, const Epilogue& epilogue) {
  using Result = typename Tile::Result;
  if constexpr (Tile::kStagesResidual) stored = 0;
  ForEachBox<Tile>(corner, [&](int number, int block, int left, Corner to) {
    Held<Result> values[kBoxWidth<Tile> / 2];
    if constexpr (Tile::kStagesResidual) ReadBox<Result>(boxes + number * kBoxBytes, values);
    ComputePairs<Tile>(problem, corner, sums, block, left, epilogue, values);
    SendBox<Result, Tile::kBoxes>(values, boxes, stored, epilogue.result, to);
  });
}
