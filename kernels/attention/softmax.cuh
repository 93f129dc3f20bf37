// What the main loops of attention share: the order of the work, and a softmax that takes the
// keys a tile at a time. A warp has 16 rows, and its scores and values lie as tiles.cuh's sums do.
#pragma once

#include "attention/problem.cuh"
#include "common/ampere.cuh"

template <class T>
inline Matrix MatrixAt(const T* first, int pitch, int columns) {
  return {reinterpret_cast<const u8*>(first), i64{pitch} * i64{sizeof(T)}, 0,
          columns * int{sizeof(T)}};
}

// What one block computes at a time.
struct Task {
  int head, row, part;
};

// Heads run in groups. Under a causal mask later rows take longer, so in the last group they go
// first. The groups before it rise and fall in turn: after a jump in length, some blocks would get
// two long tasks, and keep the others waiting at the end.
template <class Tile>
struct TaskOrder {
  u32 heads, heads_at_once, parts, per_head, count;
  bool is_backward;

  explicit TaskOrder(const AttentionProblem& problem)
      : heads(problem.heads),
        heads_at_once(problem.heads_at_once),
        parts(Tile::kMaySplit ? problem.parts : 1),
        per_head(CeilDiv(problem.queries, Tile::kRows) * parts),
        count(heads * per_head),
        is_backward(problem.is_backward) {}

  Task operator[](u32 number) const {
    const u32 from_end = count - 1 - number;
    const u32 later_groups = from_end / (heads_at_once * per_head);
    const u32 later_heads = later_groups * heads_at_once;
    const u32 together = min(heads_at_once, heads - later_heads);
    const u32 among_them = from_end - later_heads * per_head;
    const u32 rising = among_them / together;
    const u32 in_head = later_groups % 2 == 0 ? rising : per_head - 1 - rising;
    const u32 head = heads - 1 - later_heads - among_them % together;
    return {int(is_backward ? heads - 1 - head : head), int(in_head / parts) * Tile::kRows,
            int(in_head % parts)};
  }
};

// Of the nth task of a block that stays on its multiprocessor. Every other round runs backwards, so
// that a block with a long task then has a short one. kTogether neighbours have the same tasks.
template <int kTogether = 1>
inline u32 TaskNumber(u32 nth) {
  const u32 own = blockIdx.x / kTogether, all = gridDim.x / kTogether;
  return nth * all + (nth % 2 == 0 ? own : all - 1 - own);
}

struct KeyTiles {
  int first_key, count;
};

// The tiles that any row of the task needs. A whole warp calls this.
template <class Tile, class RangeOf>
inline KeyTiles KeyTilesOf(const AttentionProblem& problem, Task task, RangeOf range_of) {
  // Waiting for the ranges would take longer than one tile does.
  if (problem.keys <= Tile::kKeys) return {0, 1};
  int begin = problem.keys, end = 0;
#pragma unroll
  for (int down = 0; down < Tile::kRows; down += 32) {
    const int row = min(task.row + down + int(threadIdx.x % 32), problem.queries - 1);
    const KeyRange range = KeyRangeOfRow(task.head, row, range_of);
    begin = min(begin, range.is_trusted ? range.begin : 0);
    end = max(end, range.is_trusted ? range.end : problem.keys);
  }
  begin = __reduce_min_sync(~0U, begin) / 8 * 8;  // Masks are read in aligned pairs.
  const int count = CeilDiv(max(__reduce_max_sync(~0U, end) - begin, 0), Tile::kKeys);
  if constexpr (!Tile::kMaySplit) return {begin, count};
  const int each = CeilDiv(count, problem.parts);
  return {begin + task.part * each * Tile::kKeys, max(min(each, count - task.part * each), 0)};
}

// `Tile` also has:
//   kIsNarrow           Logits are within fp16's range, so scaling and shifting may round as one.
//   kHasMasks           Ranges differ from row to row.
//   kComparesPositions  The logits load 64-bit numbers. Ranges seldom leave any tile to them.
//   kBiases             So many inputs of the logits come through shared memory. `logits` then
//                       takes one more argument, with its two elements of each.
template <class Tile>
class RunningSoftmax {
 public:
  using Scores = f32[Tile::kKeys / 2];

  // `task.row` is the warp's. What all its rows have in common is found here, once for all tiles.
  template <class RangeOf>
  RunningSoftmax(const AttentionProblem& problem, Task task, RangeOf range_of)
      : problem_(&problem), task_(task) {
    const KeyRange upper = KeyRangeOfRow(task.head, Row(0), range_of);
    const KeyRange lower = KeyRangeOfRow(task.head, Row(1), range_of);
    ranges_[0] = {upper.begin, upper.end};
    ranges_[1] = {lower.begin, lower.end};
    common_ = ranges_[0];
    is_plain_ = upper.is_plain;
    is_trusted_ = false;
    if constexpr (Tile::kHasMasks) {
      common_ = {__reduce_max_sync(~0U, max(upper.begin, lower.begin)),
                 __reduce_min_sync(~0U, min(upper.end, lower.end))};
      is_plain_ = __all_sync(~0U, upper.is_plain & lower.is_plain);
      is_trusted_ = __all_sync(~0U, upper.is_trusted & lower.is_trusted);
    }
  }

  const Task& task() const { return task_; }

  // The largest logits so far. Another group with the same rows may start from them.
  float2 tops() const { return {tops_[0], tops_[1]}; }
  void StartFrom(float2 tops) {
    tops_[0] = tops.x;
    tops_[1] = tops.y;
  }

  // Turns scores into weights, against the largest logit so far.
  template <class Logits>
  void Weigh(Scores& scores, int first_key, Logits logits) {
    if (FindTops(scores, first_key, logits, nullptr)) return Raise(scores);
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; ++i) scores[i] = 0;
  }

  // The two halves of that. The first returns false if no key of the tile has any weight. `biases`
  // are the warp's rows of those that TMA has loaded.
  template <class Logits>
  bool FindTops(Scores& scores, int first_key, Logits logits, const u8* biases) {
    const int end_key = first_key + Tile::kKeys;
    bool has_logits = false;
    if (!is_plain_ | (common_.begin > first_key) | (common_.end < end_key)) {
      const int key = first_key + threadIdx.x % 4 * 2;
      has_logits = !is_plain_ || (Tile::kHasMasks && !is_trusted_ && !MasksHold(scores, first_key));
      if (has_logits) {
        ComputeLogits(scores, key, is_plain_ ? 1 / Tile::kScale : 1, logits, biases);
      } else if (Tile::kHasMasks && IsHidden(first_key)) {
        corrections_[0] = corrections_[1] = 1;
        return false;
      }
      if (!has_logits || end_key > problem_->keys) Mask(scores, key, has_logits);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      f32 top = tops_[half], other = scores[half * 2];
#pragma unroll
      for (int i = half * 2; i < Tile::kKeys / 2; i += 4) {
        top = fmaxf(top, scores[i + 1]);
        other = fmaxf(other, scores[i]);
      }
      top = fmaxf(top, other);
      top = fmaxf(top, __shfl_xor_sync(~0U, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0U, top, 2));
      shifts_[half] = ShiftFor(top);
      corrections_[half] = NormalExp2((tops_[half] - shifts_[half]) * rate());
      tops_[half] = top;
      sums_[half] *= corrections_[half];
    }
    if (!Tile::kIsNarrow || has_logits) {
#pragma unroll
      for (int i = 0; i < Tile::kKeys / 2; ++i) scores[i] -= shifts_[i / 2 % 2];
      shifts_[0] = shifts_[1] = 0;
    }
    return true;
  }

  void Raise(Scores& scores) {
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; ++i) {
      scores[i] = NormalExp2(fma(scores[i], rate(), -shifts_[i / 2 % 2] * rate()));
      sums_[i / 2 % 2] += scores[i];
    }
  }

  // Brings the weighted values of earlier tiles to the scale of the last one's weights.
  template <int kCount>
  void Correct(f32 (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= corrections_[i / 2 % 2];
  }

  // Two groups with the same rows have had different keys. One leaves all that it has found, with
  // its threads side by side, and the other joins that to its own.
  template <int kCount>
  void Leave(const f32 (&values)[kCount], float4 (&to)[kCount / 4 + 1][128]) const {
    const int own = threadIdx.x % 128;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      to[i / 4][own] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    to[kCount / 4][own] = {tops_[0], tops_[1], sums_[0], sums_[1]};
  }

  template <int kCount>
  void Join(f32 (&values)[kCount], const float4 (&from)[kCount / 4 + 1][128]) {
    const auto other = [&](int i) {
      return BitCast<Vector<f32, 4>>(from[i / 4][threadIdx.x % 128])[i % 4];
    };
    f32 factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const f32 top = fmaxf(tops_[half], other(kCount + half));
      corrections_[half] = NormalExp2((tops_[half] - ShiftFor(top)) * rate());
      factors[half] = NormalExp2((other(kCount + half) - ShiftFor(top)) * rate());
      tops_[half] = top;
      sums_[half] = fma(other(kCount + 2 + half), factors[half], sums_[half] * corrections_[half]);
    }
    Correct(values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = fma(other(i), factors[i / 2 % 2], values[i]);
  }

  // After the last tile. If the row has other parts, it leaves this one and returns false.
  // column_of(i) is the column of values[i], which for an even i is the first of a pair.
  template <int kCount, class ColumnOf>
  bool Normalize(f32 (&values)[kCount], ColumnOf column_of) {
#pragma unroll
    for (f32& sum : sums_) {
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
    }
    if (Tile::kMaySplit && problem_->parts > 1) {
      const auto partial = [&](int row) {
        return PartialOf<Tile>(*problem_, task_.head, row, task_.part);
      };
      StoreRows(values, column_of, partial);
      const f32 scale = is_plain_ ? Tile::kScale : 1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (HasRow(half) && threadIdx.x % 4 == 0)
          Store(partial(Row(half)) + Tile::kWidth, tops_[half] * scale, sums_[half]);
      }
      return false;
    }
    const f32 normalizers[] = {Normalizer<Tile>(sums_[0]), Normalizer<Tile>(sums_[1])};
    if (Tile::kZeroes == Zeroes::kNaNRows &&
        __any_sync(~0U, normalizers[0] == 0 | normalizers[1] == 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = normalizers[i / 2 % 2] == 0 ? 0 : values[i];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= normalizers[i / 2 % 2];
    return true;
  }

  // With runs of 4 columns, values[i + 4] follows the pair at values[i].
  template <int kRun = 2, int kCount, class ColumnOf, class RowStart>
  void StoreRows(const f32 (&values)[kCount], ColumnOf column_of, RowStart row_start) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if (i % (2 * kRun) >= 4 || !HasRow(i / 2 % 2) || column_of(i) >= Tile::kWidth) continue;
      auto* to = row_start(Row(i / 2 % 2)) + column_of(i);
      if constexpr (kRun == 2) {
        Store(to, values[i], values[i + 1]);
      } else {
        Store(to, values[i], values[i + 1], values[i + 4], values[i + 5]);
      }
    }
  }

 private:
  struct Keys {
    int begin, end;
  };

  f32 rate() const { return is_plain_ ? Tile::kScale * kLog2OfE : kLog2OfE; }
  bool HasRow(int half) const {
    return task_.row + half * 8 + int(threadIdx.x % 32 / 4) < problem_->queries;
  }
  int Row(int half) const {
    return min(task_.row + half * 8 + int(threadIdx.x % 32 / 4), problem_->queries - 1);
  }

  // Whether the hidden keys of this tile certainly have no weight. That takes a visible key whose
  // score is known, and no score that is huge or NaN.
  bool MasksHold(const Scores& scores, int first_key) const {
    f32 largest[8] = {};
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; ++i) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest[i % 8]) : "f"(fabsf(scores[i])));
    }
    const auto holds = [&](int half) {
      const auto is_modest = [](f32 score) { return score * Tile::kScale < kLargestTrustedLogit; };
      const f32* own = largest + 2 * half;
      return is_modest(own[0]) & is_modest(own[1]) & is_modest(own[4]) & is_modest(own[5]) &
             (is_modest(-tops_[half]) | Overlaps(ranges_[half], first_key));
    };
    return __all_sync(~0U, holds(0) & holds(1));
  }

  static bool Overlaps(Keys range, int first_key) {
    return (range.begin < first_key + Tile::kKeys) & (range.end > first_key);
  }
  bool IsHidden(int first_key) const {
    return !__any_sync(~0U, Overlaps(ranges_[0], first_key) | Overlaps(ranges_[1], first_key));
  }

  template <class Logits>
  void ComputeLogits(Scores& scores, int key, f32 factor, Logits logits, const u8* biases) const {
    const int last = problem_->keys - 1;
    u32 fragments[Tile::kBiases + 1][4];
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 2; i += 2) {
      const int own = key + i / 4 * 8;
      // The branch keeps the assembler from starting so many loads that registers would spill.
      if (Tile::kComparesPositions && i > 0 && i % 4 == 0 && own > last) return;
      const auto compute = [&](auto... staged) {
        logits(
            scores[i], scores[i + 1], task_.head, Row(i / 2 % 2), min(own, last & ~1),
            min(own + 1, last),
            [&](auto first, auto second) {
              scores[i] = Widen(first) * factor;
              scores[i + 1] = Widen(second) * factor;
            },
            staged...);
      };
      if constexpr (Tile::kBiases == 0) {
        compute();
      } else {
        constexpr int kPanels = CeilDiv(Tile::kKeys, 64);
        const int lane = threadIdx.x % 32;
        f32 staged[2 * Tile::kBiases];
#pragma unroll
        for (int j = 0; j < 2 * Tile::kBiases; ++j) {
          const u8* panel = biases + (j / 2 * kPanels + i / 32) * Tile::kRows * kStepBytes;
          if (i % 8 == 0 && j % 2 == 0)
            LoadFragment(panel + Swizzled(lane % 16, i % 32 / 4 + lane / 16), fragments[j / 2]);
          staged[j] =
              BitCast<Vector<typename Tile::Operand, 2>>(fragments[j / 2][i % 8 / 2])[j % 2];
        }
        compute(staged);
      }
    }
  }

  // A bit for each of a thread's keys in a row that lies less than `further` behind its first.
  static u32 BitsBefore(int further) {
    const int ahead = max(further, 0);
    return __funnelshift_lc(~0U, 0, ahead / 8 * 2 + min(ahead % 8, 2));
  }

  // One instruction turns several bits into predicates, where each comparison would take its own.
  void Mask(Scores& scores, int key, bool only_beyond_keys) const {
    static_assert(Tile::kKeys <= 128);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Keys range = only_beyond_keys ? Keys{0, problem_->keys} : ranges_[half];
      const u32 visible = BitsBefore(range.end - key) & ~BitsBefore(range.begin - key);
#pragma unroll
      for (int own = 0; own < Tile::kKeys / 4; ++own) {
        if ((visible & 1U << own) == 0) scores[own / 2 * 4 + half * 2 + own % 2] = MinusInfinity();
      }
    }
  }

  const AttentionProblem* problem_;
  Task task_;
  Keys ranges_[2], common_;
  int is_plain_, is_trusted_;
  f32 tops_[2] = {MinusInfinity(), MinusInfinity()};
  f32 sums_[2] = {0, 0};
  f32 corrections_[2], shifts_[2];
};

// Weights as the first operand of a 16-bit matmul, for each 16 keys.
template <class Tile>
inline void NarrowWeights(const f32 (&weights)[Tile::kKeys / 2],
                          u32 (&pairs)[Tile::kKeys / 16][4]) {
#pragma unroll
  for (int i = 0; i < Tile::kKeys / 4; ++i)
    pairs[i / 4][i % 4] = NarrowPair<typename Tile::Operand>(weights[2 * i], weights[2 * i + 1]);
}

inline int ColumnOfSum(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2; }
