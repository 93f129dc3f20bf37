// An epilogue that works element for element runs on the sums where they lie. Each warp collects a
// result in boxes of 16 rows of 128 bytes. TMA stores a whole box while the next tile runs. The
// warp stores any other itself, 16 bytes in each thread: L2 takes as long for 16 bytes of a row as
// for 64.
//
// `Tile` also has:
//   Result, kResults  The type of the one or two results. TMA stores only the first.
//   kBoxes     How many each warp has for TMA. With 0 it has one, and uses no TMA.
//   kSumsPerResult  1, or 2 where each 8 columns of the result follow from 16 sums.
//   kStagesResidual  TMA first fills the boxes with an input of the result's type and size.
//   kIsRagged  Tiles reach beyond the last column.
//   kLeftMoments  For a later matmul's norm, it also stores the sum of squares of each kLeftRun
//              columns, and with 2 the plain sum. They lie as [moment, run, row].
#pragma once

#include "common/ampere.cuh"
#include "common/hopper.cuh"

inline constexpr int kBoxBytes = 16 * kStepBytes;
template <class Tile>
inline constexpr int kResultColumns = Tile::kColumns / Tile::kSumsPerResult;

template <class T>
using Held = decltype(Widen(T{}));

template <class T>
struct ResultMatrix {
  T* first;
  i64 pitch;
};

// compute(the thread's sums from this pair's on, the residual's pair, row, pair of columns,
// whether those exist, give) calls give with the two elements of each result.
template <class T, class Compute>
struct BoxEpilogue {
  const TensorMap& map;
  const TensorMap& residual;
  ResultMatrix<T> first, second;
  ResultMatrix<f32> run_sums;
  Compute compute;
};
template <class T, class Compute>
BoxEpilogue(const TensorMap&, const TensorMap&, ResultMatrix<T>, ResultMatrix<T>, ResultMatrix<f32>,
            Compute) -> BoxEpilogue<T, Compute>;

// A box of a tile: its block of rows, and its columns.
struct BoxPlace {
  int block, left, width;
};

// Sets `values`, of which the first may hold the residual. Threads beyond the result compute
// another row or pair.
template <class Tile, int kCount, class Epilogue>
inline void ComputePairs(const Problem& problem, Corner corner, const Sums<Tile>& sums,
                         BoxPlace box, const Epilogue& epilogue,
                         Held<typename Tile::Result> (&values)[Tile::kResults][kCount]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    if (i >= box.width / 2) break;
    const ResultRow row = RowAt<Tile>(problem, corner, box.block * 64 + i / 2 % 2 * 8 + lane / 4);
    const int pair = (corner.column / Tile::kSumsPerResult + box.left) / 2 + i / 4 * 4 + lane % 4;
    const int pairs = problem.n / Tile::kSumsPerResult / 2;
    const Sum<Tile>* own =
        sums[box.block] + (box.left / 2 + i / 4 * 4) * Tile::kSumsPerResult + i % 4;
    epilogue.compute(own, values[0] + i, row.number, Tile::kIsRagged ? min(pair, pairs - 1) : pair,
                     row.exists && (!Tile::kIsRagged || pair < pairs), [&](auto... given) {
                       const Held<typename Tile::Result> all[] = {Widen(given)...};
#pragma unroll
                       for (int j = 0; j < 2 * Tile::kResults; ++j)
                         values[j / 2][i + j % 2] = all[j];
                     });
  }
}

// Of a thread's part of a run in two rows. A run may lie in several boxes.
template <class Tile>
class RunSums {
 public:
  template <int kCount>
  void Add(const Problem& problem, Corner box, BoxPlace place, const f32 (&values)[kCount],
           ResultMatrix<f32> to) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i >= place.width / 2) break;
      const int half = i / 2 % 2;
      const int in_run = (place.left / 2 + i) % (Tile::kLeftRun / 2);
      const bool is_first = in_run == 2 * half;
      squares_[half] = is_first ? values[i] * values[i] : fma(values[i], values[i], squares_[half]);
      sums_[half] = is_first ? values[i] : sums_[half] + values[i];
      if (in_run == Tile::kLeftRun / 2 - 1) Leave(problem, box, box.column + 2 * i, to);
    }
  }

 private:
  // Of the four threads that share the rows, each ends up with one moment of one row.
  void Leave(const Problem& problem, Corner box, int column, ResultMatrix<f32> to) const {
    const int lane = threadIdx.x % 32;
    const auto keep_one = [lane](int partner, f32 first, f32 second) {
      const bool is_second = (lane & partner) != 0;
      return (is_second ? second : first) +
             __shfl_xor_sync(~0U, is_second ? first : second, partner);
    };
    const f32 square = keep_one(1, squares_[0], squares_[1]);
    const f32 own =
        keep_one(2, square, Tile::kLeftMoments == 2 ? keep_one(1, sums_[0], sums_[1]) : square);
    const int moment = lane / 2 % 2;
    const ResultRow row = RowAt<Tile>(problem, box, lane / 4 + lane % 2 * 8);
    if (moment < Tile::kLeftMoments && row.exists && (!Tile::kIsRagged || column < problem.n))
      to.first[u32(moment * problem.n + column) / Tile::kLeftRun * to.pitch + row.number] = own;
  }

  f32 squares_[2] = {}, sums_[2] = {};
};

// The byte at which a thread's values `i` and `i + 1` lie.
template <class T>
inline int PairInBox(int i) {
  const u32 lane = threadIdx.x % 32;
  const u32 byte = (i / 4 * 8 + lane % 4 * 2) * sizeof(T);
  return Swizzled(i / 2 % 2 * 8 + lane / 4, byte / 16) + byte % 16;
}

// `values` lie as sums do.
template <class T, int kCount>
inline void FillBox(const Held<T> (&values)[kCount], int width, u8* box) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kCount; i += kIsHalf<T> ? 8 : 2) {
    if (i >= width / 2) break;
    if constexpr (kIsHalf<T>) {
      const auto pair = [&](int at) { return NarrowPair<T>(values[i + at], values[i + at + 1]); };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       SharedAddress(box + Swizzled(lane % 16, i / 4 + lane / 16))),
                   "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6))
                   : "memory");
    } else {
      Store(reinterpret_cast<T*>(box + PairInBox<T>(i)), values[i], values[i + 1]);
    }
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

// The next of the warp's `boxes`, once TMA has read it.
template <int kBoxes>
inline u8* TakeBox(u8* boxes, u32& stored) {
  if constexpr (kBoxes == 0) {
    return boxes;
  } else {
    AwaitBoxes<kBoxes - 1>();
    __syncwarp();
    return boxes + stored++ % kBoxes * kBoxBytes;
  }
}

template <class T, int kCount>
inline void SendBox(const Held<T> (&values)[kCount], u8* box, const TensorMap& map, Corner to) {
  FillBox<T>(values, 2 * kCount, box);
  PublishShared();
  __syncwarp();
  if (ElectOne()) StoreBox(map, to.column, to.row, to.batch, box);
}

// put(row, column, store) calls store(where that element goes), if it exists.
template <class T, int kCount, class Put>
inline void StoreVectors(const Held<T> (&values)[kCount], int width, u8* box, Put put) {
  constexpr int kLanes = 16 / sizeof(T);
  FillBox<T>(values, width, box);
  __syncwarp();
  const u32 across = width / kLanes;
#pragma unroll
  for (u32 first = 0; first < 16 * 8; first += 32) {
    if (first >= 16 * across) break;
    const u32 number = first + threadIdx.x % 32;
    if (first + 32 > 16 * across && number >= 16 * across) break;
    const uint4 vector =
        *reinterpret_cast<const uint4*>(box + Swizzled(number / across, number % across));
    put(number / across, number % across * kLanes,
        [&](T* to) { *reinterpret_cast<uint4*>(to) = vector; });
  }
  __syncwarp();
}

template <class Tile>
inline constexpr int kBoxWidth = kStepBytes / sizeof(typename Tile::Result);
template <class Tile>
inline constexpr int kBoxesAcross = CeilDiv(kResultColumns<Tile>, kBoxWidth<Tile>);

// Calls visit(number, place, corner in the result). `corner` is the warp's.
template <class Tile, class Visit>
inline void ForEachBox(Corner corner, Visit visit) {
#pragma unroll
  for (int number = 0; number < kBlocks<Tile> * kBoxesAcross<Tile>; ++number) {
    const int block = number / kBoxesAcross<Tile>;
    const int left = number % kBoxesAcross<Tile> * kBoxWidth<Tile>;
    visit(
        number, BoxPlace{block, left, min(kBoxWidth<Tile>, kResultColumns<Tile> - left)},
        Corner{corner.batch, corner.row + block * 64, corner.column / Tile::kSumsPerResult + left});
  }
}

template <class Tile>
inline void LoadResidual(const TensorMap& map, Corner corner, u8* boxes, Barrier& loaded) {
  static_assert(kBlocks<Tile> * kBoxesAcross<Tile> <= Tile::kBoxes && Tile::kResults == 1);
  if (ElectOne()) {
    AwaitBoxes<0>();
    loaded.ArriveExpecting(kBlocks<Tile> * kBoxesAcross<Tile> * kBoxBytes);
    ForEachBox<Tile>(corner, [&](int number, BoxPlace /*place*/, Corner from) {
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
  RunSums<Tile> run_sums;
  ForEachBox<Tile>(corner, [&](int number, BoxPlace place, Corner to) {
    Held<Result> values[Tile::kResults][kBoxWidth<Tile> / 2] = {};
    if constexpr (Tile::kStagesResidual) ReadBox<Result>(boxes + number * kBoxBytes, values[0]);
    ComputePairs<Tile>(problem, corner, sums, place, epilogue, values);
    if constexpr (Tile::kLeftMoments > 0)
      run_sums.Add(problem, to, place, values[0], epilogue.run_sums);
    u8* const box = TakeBox<Tile::kBoxes>(boxes, stored);
    const auto store_vectors = [&](const auto& own, ResultMatrix<Result> matrix) {
      StoreVectors<Result>(own, place.width, box, [&](int down, int across, auto store) {
        const ResultRow row = RowAt<Tile>(problem, to, down);
        const int column = to.column + across;
        if (row.exists && (!Tile::kIsRagged || column < problem.n / Tile::kSumsPerResult))
          store(matrix.first + row.number * matrix.pitch + column);
      });
    };
    if constexpr (Tile::kResults > 1) store_vectors(values[1], epilogue.second);
    if (Tile::kBoxes > 0 && place.width == kBoxWidth<Tile>)
      return SendBox<Result>(values[0], box, epilogue.map, to);
    store_vectors(values[0], epilogue.first);
    if constexpr (Tile::kStagesResidual) PublishShared();
    if constexpr (Tile::kBoxes > 0) CommitBulk();
  });
}
