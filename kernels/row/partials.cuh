// Reductions over many tiles. A thread adds to its own total, neighbouring threads leave one
// partial result together, and a second kernel finishes those in a fixed order.
#pragma once

#include "common/math.cuh"
#include "row/rows.cuh"

enum class Combining { kAdd, kMax, kMin };

// kLanes neighbouring threads call this together.
template <int kLanes, class Total>
inline void Leave(Total total, Total* partial, bool exists);

#ifdef __CUDA_ARCH__
template <int kLanes, class Total>
inline void Leave(Total total, Total* partial, bool exists) {
  total.template Join<kLanes>();
  if (exists && threadIdx.x % kLanes == 0) *partial = total;
}
#endif

template <Combining kHow>
struct Total {
  f32 value = BitCast<f32>(kHow == Combining::kAdd   ? 0
                           : kHow == Combining::kMax ? 0xff800000
                                                     : 0x7f800000);

  static f32 Combine(f32 a, f32 b) {
    return kHow == Combining::kAdd ? a + b : kHow == Combining::kMax ? Max(a, b) : Min(a, b);
  }

  void operator()(auto... terms) { ((value = Combine(value, terms)), ...); }
  // Behind an `if`, the compiler would compute the terms there too, one call's at a time.
  void AddIf(bool exists, auto... terms) {
    Total added = *this;
    added(terms...);
    value = Where(exists, added.value, value);
  }
  void Merge(const Total& other) { value = Combine(value, other.value); }

#ifdef __CUDA_ARCH__
  template <int kLanes>
  void Join() {
    value = ReduceInWarp<kLanes>(value, Combine);
  }
#endif

  // The threads of a row call this together.
  template <class Rows, int kSite, int kLanes>
  static f32 Finish(const Total* partials, int count) {
    Total total;
    for (int i = Rows::Lane(); i < count; i += kLanes) total.Merge(partials[i]);
    return Rows::template Reduce<kSite>(total.value, Combine);
  }
};

struct MagnitudeBound : Total<Combining::kMax> {
  void operator()(auto... values) { ((value = Max(value, fabsf(Widen(values)))), ...); }

  // A block of kThreads calls this together.
  template <int kThreads>
  static void FinishInto(f32* result, const MagnitudeBound* partials, int count) {
    const f32 bound = Finish<RowLayout<kThreads, 1, 1, false>, 0, kThreads>(partials, count);
    if (threadIdx.x == 0) Store(result, bound);
  }
};

struct alignas(8) Extremes {
  Total<Combining::kMin> least;
  Total<Combining::kMax> largest;

  void operator()(auto... values) {
    least(values...);
    largest(values...);
  }
  void Merge(const Extremes& other) {
    least.Merge(other.least);
    largest.Merge(other.largest);
  }

#ifdef __CUDA_ARCH__
  template <int kLanes>
  void Join() {
    least.Join<kLanes>();
    largest.Join<kLanes>();
  }
#endif

  template <int kThreads>
  static void FinishInto(f32* result, const Extremes* partials, int count) {
    Extremes own;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += kThreads) own.Merge(partials[i]);
    const auto both = RowLayout<kThreads, 1, 1, false>::template ReduceEach<0>(
        Vector<f32, 2>{-own.least.value, own.largest.value}, decltype(largest)::Combine);
    if (threadIdx.x < 2) Store(result + threadIdx.x, threadIdx.x == 0 ? -both[0] : both[1]);
  }
};

// One of `threads` adds its share of `count` elements to `total`.
template <class Bound, class T>
inline void Scan(Bound& total, const T* elements, i64 count, i64 thread, i64 threads) {
  constexpr int kLanes = 16 / sizeof(T);
#pragma unroll 4
  for (i64 first = thread * kLanes; first + kLanes <= count; first += threads * kLanes) {
    const Vector<T, kLanes> vector = Load<kLanes>(elements + first);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) total(vector[lane]);
  }
  if (thread < count % kLanes) total(Load<1>(elements + count - 1 - thread)[0]);
}

// The sum of squared distances from the mean. They are taken from one of the values instead, which
// unlike zero lies near enough to the mean that little cancels when that is put right.
template <class T>
struct alignas(16) DeviationsIn {
  T count = 0, pivot = 0, sum = 0, squares = 0;

  void operator()(auto... terms) { AddIf(true, terms...); }

  // The pivot means nothing while the count is zero. An infinite one would make the sum NaN.
  void AddIf(bool exists, f32 first, auto... others) {
    pivot = (count == 0) & isfinite(first) ? first : pivot;
    count += exists ? 1.0f + sizeof...(others) : 0.0f;
    f32 new_sum = sum, new_squares = squares;
    const auto add = [&](f32 distance) {
      new_sum += distance;
      new_squares = fma(distance, distance, new_squares);
    };
    add(first - pivot);
    (add(others - pivot), ...);
    sum = Where(exists, new_sum, sum);
    squares = Where(exists, new_squares, squares);
  }

  void MoveTo(T new_pivot) {
    const T shift = count == 0 ? 0 : pivot - new_pivot;
    squares += shift * fma(count, shift, 2 * sum);
    sum = fma(count, shift, sum);
    pivot = new_pivot;
  }

  void Merge(const DeviationsIn& other) {
    pivot = count == 0 ? other.pivot : pivot;
    AddAtPivot(other);
  }

  void AddAtPivot(DeviationsIn other) {
    other.MoveTo(pivot);
    count += other.count;
    sum += other.sum;
    squares += other.squares;
  }

#ifdef __CUDA_ARCH__
  template <int kLanes>
  void Join() {
    MoveTo(__shfl_sync(~0U, pivot, 0, kLanes));
    count = ReduceInWarp<kLanes>(count, Add<T>);
    sum = ReduceInWarp<kLanes>(sum, Add<T>);
    squares = ReduceInWarp<kLanes>(squares, Add<T>);
  }
#endif

  struct Finished {
    f32 squares, sum;
  };

  // In fp64, since among so many values the pivot may be an outlier.
  template <class Rows, int kSite, int kLanes>
  static Finished Finish(const DeviationsIn* partials, int count) {
    DeviationsIn<f64> total{0, partials[0].pivot};
    for (int i = Rows::Lane(); i < count; i += kLanes) {
      const DeviationsIn one = partials[i];
      total.AddAtPivot({one.count, one.pivot, one.sum, one.squares});
    }
    const f64 values = Rows::template Reduce<kSite>(total.count, Add<f64>);
    const f64 sum = Rows::template Reduce<kSite + 1>(total.sum, Add<f64>);
    const f64 squares = Rows::template Reduce<kSite + 2>(total.squares, Add<f64>);
    return {f32(Relu(squares - sum * sum / values)), f32(fma(values, total.pivot, sum))};
  }
};
using Deviations = DeviationsIn<f32>;
