// How a generated kernel describes attention to a main loop, and how a row's parts are joined.
//
// A kernel describes itself in a struct, `Tile` here:
//   kOperands, Result  How queries, keys and values are stored, and the result's type.
//   kDepth, kWidth     The elements of a query or a key, and of a value.
//   kRows, kKeys       The queries of a block, and the keys that it takes at once.
//   kScale             What makes a score a logit where no mask applies.
//   kZeroes            Which rows give zeros.
//   kMaySplit          Several blocks may share the keys of a row.
// And in three functions:
//   locate(head, give)       calls give(queries, keys, values, result, biases...) with where each
//                            begins.
//   range_of(head, row, give) calls give(first key, end, is_plain, is_trusted). See KeyRange.
//   logits(first score, second score, head, row, first key, second key, give) calls give(first,
//                            second).
#pragma once

#include "common/math.cuh"
#include "matmul/problem.cuh"

enum class Zeroes {
  kNone,
  kBlindRows,  // Every logit is minus infinity.
  kNaNRows,    // Those too, and any other whose weights are NaN.
};

struct AttentionProblem {
  int heads, queries, keys;
  int parts;          // Into which a row's keys are cut.
  int heads_at_once;  // Their keys and values about fit in L2 together.
  int query_pitch, key_pitch, value_pitch, result_pitch;
  bool is_backward;  // The tasks begin with the last heads.
  f32* partials;
};

// In a bucket, the keys that are no padding. count(give) calls give(their number).
template <class Count>
inline int FilledKeys(i64 capacity, Count count) {
  i64 keys;
  count([&](i64 filled) { keys = Min(Max(filled, i64{1}), capacity); });
  return keys;
}

template <class Tile>
struct AttentionTensors {
  const typename Tile::Operand *queries, *keys, *values;
  typename Tile::Result* result;
};

// In elements.
struct HeadStarts {
  i64 queries, keys, values, result, biases[2];
};

template <class Locate>
inline HeadStarts StartsOf(int head, Locate locate) {
  HeadStarts starts;
  locate(head, [&](i64 queries, i64 keys, i64 values, i64 result, auto... biases) {
    starts = {queries, keys, values, result, {biases...}};
  });
  return starts;
}

// Masks hide the keys outside it. If it is plain, the logits inside it are kScale times the scores.
struct KeyRange {
  int begin, end;
  bool is_plain;
  // No score can overcome the masks, and all values are finite, so hidden keys need not be read.
  bool is_trusted;
};

// tf32 would drop the low part of a tiny fp32 number. Times this, it is still below the whole.
inline constexpr f32 kLowEnlargement = 0x1p10f;

// Adds the enlarged sum of the products with a low part. It is NaN beside an infinity.
inline f32 JoinProducts(f32 large, f32 small) {
  return isfinite(large) ? fma(small, 1 / kLowEnlargement, large) : large;
}

// Masks hide a key by over twice this much.
inline constexpr f32 kLargestTrustedLogit = 32000;

template <class RangeOf>
inline KeyRange KeyRangeOfRow(int head, int row, RangeOf range_of) {
  KeyRange range;
  range_of(head, row, [&](int begin, int end, bool is_plain, bool is_trusted) {
    range = {begin, end, is_plain, is_trusted};
  });
  return range;
}

// What a row's weighted values are multiplied by, or 0 if they must not be read.
template <class Tile>
inline f32 Normalizer(f32 sum) {
  const bool is_zero = (Tile::kZeroes == Zeroes::kBlindRows && sum == 0) ||
                       (Tile::kZeroes == Zeroes::kNaNRows && !(sum > 0));
  return is_zero ? 0 : FastReciprocal(sum);
}

template <class Tile>
inline f32 Normalized(f32 value, f32 normalizer) {
  return Tile::kZeroes == Zeroes::kNaNRows && normalizer == 0 ? 0 : value * normalizer;
}

inline f32 MinusInfinity() { return BitCast<f32>(0xff800000U); }
// What is subtracted from the logits of a row whose largest is `top`.
inline f32 ShiftFor(f32 top) { return top == MinusInfinity() ? 0 : top; }

// A part leaves its weighted values, its largest logit and the sum of its weights, in whole
// sectors.
template <class Tile>
inline f32* PartialOf(const AttentionProblem& problem, int head, int row, int part) {
  return problem.partials +
         ((i64{head} * problem.queries + row) * problem.parts + part) * (Tile::kWidth + 8);
}

// Each thread takes four columns.
template <class Tile, class Locate>
inline void JoinParts(const AttentionProblem& problem, int thread, typename Tile::Result* result,
                      Locate locate) {
  constexpr int kAcross = Tile::kWidth / 4, kAtOnce = 8;
  const int column = thread % kAcross * 4;
  const int row = thread / kAcross % problem.queries;
  const int head = thread / kAcross / problem.queries;
  if (head >= problem.heads) return;
  f32 top = MinusInfinity(), sum = 0, values[4] = {};
#pragma unroll 1
  for (int first = 0; first < problem.parts; first += kAtOnce) {
    Vector<f32, 4> own_values[kAtOnce];
    Vector<f32, 2> tops_and_sums[kAtOnce];
    const f32 earlier_top = top;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = first + i < problem.parts;
      const f32* partial = PartialOf<Tile>(problem, head, row, first + i);
      own_values[i] = LoadNow<4>(partial + column, exists);
      tops_and_sums[i] = Load<2>(partial + Tile::kWidth, exists);
      if (exists) top = fmaxf(top, tops_and_sums[i][0]);
    }
    const auto share_of = [&](f32 own_top) {
      return NormalExp2((own_top - ShiftFor(top)) * kLog2OfE);
    };
    sum *= share_of(earlier_top);
#pragma unroll
    for (f32& value : values) value *= share_of(earlier_top);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const f32 share = first + i < problem.parts ? share_of(tops_and_sums[i][0]) : 0;
      sum = fma(tops_and_sums[i][1], share, sum);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = fma(own_values[i][j], share, values[j]);
    }
  }
  const f32 normalizer = Normalizer<Tile>(sum);
#pragma unroll
  for (f32& value : values) value = Normalized<Tile>(value, normalizer);
  Store(result + StartsOf(head, locate).result + i64{row} * problem.result_pitch + column,
        values[0], values[1], values[2], values[3]);
}
