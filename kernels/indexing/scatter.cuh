// Each element of the result looks for its updates and applies them in order, with no atomics.
#pragma once

#include "indexing/block.cuh"

struct Replace {
  auto operator()(auto /*old_value*/, auto update) const { return update; }
};

// There are `count` updates of `length` elements.
template <class T, class Index>
struct Scatter {
  const T* data;
  const i64* rows;
  const T* updates;
  const i64* order;  // Null if there are so few that each is looked at.
  T* result;
  Index elements, length, count;

  template <int kThreads, int kLanes, class Combine>
  void Run(Combine combine) const {
    InGrid<kThreads>(elements / kLanes, [&](Index vector) {
      const Index first = vector * kLanes;
      const Index row = first / length;
      const auto old_values = Load<kLanes>(data + first);
      decltype(old_values[0]) values[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = old_values[lane];
      const auto apply = [&](Index update) {
        const auto lanes = Load<kLanes>(updates + update * length + first % length);
        for (int lane = 0; lane < kLanes; ++lane) values[lane] = combine(values[lane], lanes[lane]);
      };
      if (order) {
        const auto row_at = [&](Index i) { return Read(rows + Read(order + i)); };
        const Index end =
            PartitionPoint(Index{0}, count, [&](Index i) { return row_at(i) <= row; });
        Index begin = end > 0 && row_at(end - 1) == row ? end - 1 : end;
        if (!kIsSame<Combine, Replace> && begin < end)
          begin = PartitionPoint(Index{0}, begin, [&](Index i) { return row_at(i) < row; });
#pragma unroll 8
        for (Index i = begin; i < end; ++i) apply(Read(order + i));
      } else {
        for (Index i = 0; i < count; ++i) {
          if (Read(rows + i) == row) apply(i);
        }
      }
      if constexpr (kLanes == 4) {
        Store(result + first, values[0], values[1], values[2], values[3]);
      } else {
        Store(result + first, values[0]);
      }
    });
  }
};
