// Non-maximum suppression. A block takes one class of one image, and its boxes 64 at a time from
// the best on: it tests them against those that it has kept and against each other, and then one
// thread chooses among them.
#pragma once

#include "indexing/block.cuh"

struct alignas(16) Box {
  f32 low[2], high[2];

  static f32 Least(f32 a, f32 b) { return b < a ? b : a; }
  static f32 Most(f32 a, f32 b) { return a < b ? b : a; }

  template <class T>
  static Box At(const T* numbers, bool centered) {
    Box box;
    for (int axis = 0; axis < 2; ++axis) {
      const f32 a = Read(numbers + axis), b = Read(numbers + axis + 2);
      box.low[axis] = centered ? a - b / 2 : Least(a, b);
      box.high[axis] = centered ? a + b / 2 : Most(a, b);
    }
    return box;
  }

  f32 Area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  bool Overlaps(Box other, f64 threshold) const {
    f32 shared = 1;
    for (int axis = 0; axis < 2; ++axis)
      shared *= Most(Least(high[axis], other.high[axis]) - Most(low[axis], other.low[axis]), 0);
    return shared > 0 ? shared / (Area() + other.Area() - shared) > threshold : threshold < 0;
  }
};

// Each class has `count` boxes and keeps at most `most`.
template <class Coordinate, class Score, class Index>
struct Suppress {
  static constexpr int kChunk = 64;

  const Coordinate* boxes;
  const Score* scores;
  const i64* order;
  i64* selected;
  Box* kept_boxes;  // As many as `selected` has room for.
  Index classes, count, most;
  bool centered;
  f64 iou_threshold;
  f64 score_threshold;  // NaN if there is none.

  template <int kThreads>
  void Run() const {
    __shared__ Box chunk[kChunk];
    __shared__ Index numbers[kChunk];
    __shared__ bool is_dropped[kChunk];
    __shared__ Vector<u8, kChunk / 8> rivals[kChunk];  // A bit for each better box that overlaps.
    __shared__ Index after_chunk;
    const Index row = blockIdx.x;
    const auto number_at = [&](Index i) -> Index { return Read(order + row * count + i); };
    const auto score_of = [&](Index number) -> f64 { return Read(scores + row * count + number); };
    Box* const own = kept_boxes + row * most;
    Index kept = 0;
    for (Index first = 0; first < count && kept < most; first += kChunk) {
      // A model's own NaNs come before any box that is kept, so a later one is padding.
      const f64 best = score_of(number_at(first));
      if (best <= score_threshold || (best != best && kept > 0)) break;
      InParallel(kChunk, [&](int i) {
        numbers[i] = number_at(first + i < count ? first + i : first);
        const f64 score = score_of(numbers[i]);
        chunk[i] = Box::At(boxes + (row / classes * count + numbers[i]) * 4, centered);
        is_dropped[i] = first + i >= count || score != score || score <= score_threshold;
      });
      InParallel(kThreads, [&](int thread) {
        const int i = thread % kChunk;
        const Box box = chunk[i];
        bool overlaps = false;
#pragma unroll 4
        for (Index better = thread / kChunk; better < kept; better += kThreads / kChunk)
          overlaps |= box.Overlaps(own[better], iou_threshold);
        if (overlaps) is_dropped[i] = true;
        for (int byte = thread / kChunk; byte < kChunk / 8; byte += kThreads / kChunk) {
          u8 bits = 0;
          for (int bit = 0; bit < 8 && 8 * byte + bit < i; ++bit)
            bits |= box.Overlaps(chunk[8 * byte + bit], iou_threshold) << bit;
          rivals[i].lanes[byte] = bits;
        }
      });
      InParallel(1, [&](int) {
        Index next = kept;
        u64 chosen = 0;
        for (int i = 0; i < kChunk && next < most; ++i) {
          if (is_dropped[i] || (BitCast<u64>(rivals[i]) & chosen) != 0) continue;
          chosen |= u64{1} << i;
          own[next] = chunk[i];
          Store(selected + row * most + next++, i64{numbers[i]});
        }
        after_chunk = next;
      });
      kept = after_chunk;
    }
    InParallel(most - kept, [&](int i) { Store(selected + row * most + kept + i, i64{-1}); });
  }
};
