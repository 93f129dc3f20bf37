// Stream compaction in two kernels: each block counts its span, and then writes what it finds
// behind that of the blocks before it.
#pragma once

#include "indexing/block.cuh"

template <int kThreads, class Index>
struct NonZero {
  static constexpr int kRound = 32 * kThreads;

  const bool* mask;
  Index* counts;         // One for each block.
  Index elements, span;  // The span is a multiple of kRound.

  u32 FlagsAt(Index first) const {
    u32 flags = 0;
    if (elements - first >= 32) {
      for (int half = 0; half < 32; half += 16) {
        const auto lanes = Load<16>(mask + first + half);
        for (int lane = 0; lane < 16; ++lane) flags |= u32{lanes[lane]} << (half + lane);
      }
    } else {
      for (int i = 0; i < elements - first; ++i) flags |= u32{Read(mask + first + i)} << i;
    }
    return flags;
  }

  void Count() const {
    __shared__ Index sums[kThreads];
    InParallel(kThreads, [&](int thread) {
      Index sum = 0;
      for (Index at = 32 * thread; at < span; at += kRound)
        sum += __popc(FlagsAt(Index(blockIdx.x) * span + at));
      sums[thread] = sum;
    });
    InParallel(1, [&](int) { counts[blockIdx.x] = Sum(sums); });
  }

  // Calls found(number, position) for the first `count`. Without `fault` there may be fewer, and
  // the other numbers get position 0.
  template <class Found>
  void Write(Index count, i64* fault, Found found) const {
    __shared__ Index sums[kThreads];
    __shared__ u32 flags[kThreads];
    __shared__ Index after_round;
    Index before = SumOfBlocks(blockIdx.x, sums);
    const Index begin = Index(blockIdx.x) * span;
    for (Index first = begin; first < begin + span; first += kRound) {
      InParallel(kThreads, [&](int thread) { flags[thread] = FlagsAt(first + 32 * thread); });
      InParallel(kThreads, [&](int thread) {
        Index number = before;
        for (int other = 0; other < thread; ++other) number += __popc(flags[other]);
        for (u32 left = flags[thread]; left != 0; left &= left - 1, ++number) {
          if (number < count) found(number, first + 32 * thread + __popc(~left & (left - 1)));
        }
        if (thread == kThreads - 1) after_round = number;
      });
      before = after_round;
    }
    if (!fault) {
      const Index blocks = (elements - 1) / span + 1, step = blocks * kThreads;
      const Index first = SumOfBlocks(blocks, sums) + Index(blockIdx.x) * kThreads;
      InParallel(kThreads, [&](int thread) {
        for (Index number = first + thread; number < count; number += step) found(number, Index{0});
      });
    } else if (begin + span >= elements && before != count) {
      *fault = kOtherCountFault;
    }
  }

  // What the first `blocks` have counted.
  Index SumOfBlocks(u32 blocks, Index* sums) const {
    InParallel(kThreads, [&](int thread) {
      Index sum = 0;
      for (u32 block = thread; block < blocks; block += kThreads) sum += counts[block];
      sums[thread] = sum;
    });
    return Sum(sums);
  }

  static Index Sum(const Index* sums) {
    Index sum = 0;
    for (int i = 0; i < kThreads; ++i) sum += sums[i];
    return sum;
  }
};
