// Sorting and selection. An element's rank holds its position too, so no two are equal and every
// run gives the same order.
#pragma once

#include "indexing/block.cuh"

// They ascend as the values do. The zeros are equal, and NaN comes last.
template <class Bits, class T>
inline Bits OrderedBits(T value) {
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  if constexpr (kIsFloat<T>) {
    const Bits bits = value == 0 ? 0 : BitCast<Bits>(value);
    if (value != value) return ~Bits{0};
    return bits & kSign ? ~bits : bits | kSign;
  } else {
    return static_cast<Bits>(value) ^ (kIsSigned<T> ? kSign : 0);
  }
}

template <bool kIsWide>
struct Rank {
  u64 bits;

  static Rank Last() { return {~u64{0}}; }
  static Rank Of(auto value, bool largest, u32 position) {
    const u32 key = OrderedBits<u32>(value);
    return {u64{largest ? ~key : key} << 32 | position};
  }
  u32 position() const { return static_cast<u32>(bits); }
  bool operator<(Rank other) const { return bits < other.bits; }
};

template <>
struct Rank<true> {
  u64 key, place;

  static Rank Last() { return {~u64{0}, ~u64{0}}; }
  static Rank Of(auto value, bool largest, u32 position) {
    const u64 key = OrderedBits<u64>(value);
    return {largest ? ~key : key, position};
  }
  u32 position() const { return static_cast<u32>(place); }
  bool operator<(Rank other) const {
    return key != other.key ? key < other.key : place < other.place;
  }
};

// Each row has `length` elements, `count` candidates and `width` results. Each `run` of candidates
// gives its `kept` best.
template <class T, class Index>
struct TopK {
  using Ranked = Rank<sizeof(T) == 8>;

  const T* data;
  const i64* candidates;  // Null if they are all positions.
  i64* best;
  bool largest;
  Index length, count, width, run, kept;

  Ranked RankOf(Index row, Index candidate) const {
    const Index position = candidates ? Read(candidates + row * count + candidate) : candidate;
    return Ranked::Of(Read(data + row * length + position), largest, position);
  }

  // A block takes one run, by a bitonic network that sorts groups of kKept and then drops the worse
  // half of each pair of groups. Both sizes are powers of two.
  template <int kRun, int kKept>
  void Sort() const {
    __shared__ Ranked ranks[kRun];
    const Index runs = (count + run - 1) / run;
    const Index row = blockIdx.x / runs;
    const Index number = blockIdx.x % runs;
    const Index first = number * run;
    const int own = count - first < run ? count - first : run;
    InParallel(kRun, [&](int i) { ranks[i] = i < own ? RankOf(row, first + i) : Ranked::Last(); });
    const auto exchange = [&](int live, int stride, bool mirrors) {
      InParallel(live / 2, [&](int pair) {
        const int low = 2 * pair - (pair & (stride - 1));
        const int high = low ^ (mirrors ? 2 * stride - 1 : stride);
        const Ranked a = ranks[low], b = ranks[high];
        if (b < a) ranks[low] = b, ranks[high] = a;
      });
    };
    for (int half = 1; half < kKept; half *= 2) {
      for (int stride = half; stride > 0; stride /= 2) exchange(kRun, stride, stride == half);
    }
    for (int live = kRun / 2; live >= kKept; live /= 2) {
      InParallel(live, [&](int i) {
        const Ranked other = ranks[live + (i ^ (kKept - 1))];
        if (other < ranks[i]) ranks[i] = other;
      });
      for (int stride = kKept / 2; stride > 0; stride /= 2) exchange(live, stride, false);
    }
    InParallel(own < kept ? own : kept, [&](int i) {
      Store(best + row * width + number * kept + i, i64{ranks[i].position()});
    });
  }

  // Both halves of a run are sorted, so a candidate's place is its own plus those ahead of it in
  // the other half.
  template <int kThreads>
  void Merge(Index rows) const {
    InGrid<kThreads>(rows * count, [&](Index i) {
      const Index row = i / count;
      const Index candidate = i % count;
      const Index half = run / 2;
      const Ranked own = RankOf(row, candidate);
      const Index begin = (candidate / half ^ 1) * half;
      const Index end = count - begin < half ? count : begin + half;
      const Index ahead =
          PartitionPoint(begin, end, [&](Index other) { return RankOf(row, other) < own; }) - begin;
      const Index place = candidate % half + ahead;
      if (place < kept)
        Store(best + row * width + candidate / run * kept + place, i64{own.position()});
    });
  }
};
