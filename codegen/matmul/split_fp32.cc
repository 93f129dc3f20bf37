#include "codegen/matmul/split_fp32.h"

#include <algorithm>
#include <cmath>

#include "ir/plan/plan.h"

namespace opf {
namespace {

// This many high halves, and then their low halves, are one step of a main loop.
constexpr int64_t kRun = 32;

// Once scaled, a row's largest magnitude lies in [kTop, 2 * kTop).
constexpr double kTop = 0x1p14;
// Below this, a value's low half is subnormal, and is off by up to kLoss.
constexpr double kLossless = 0x1p-3;
constexpr double kLoss = 0x1p-25;
// What those losses may add up to, as a share of the sum of |a| * |b|.
constexpr double kTolerance = 0x1p-21;
// That sum is bounded from below by the terms in which B is at least this.
constexpr double kLarge = 0x1p4;

// A row's unit is a normal number. The sums are multiplied by A's first, which must not overflow or
// underflow.
constexpr double kLeastTop = 0x1p-112;
constexpr double kLeastTopOfA = 0x1p-64;
constexpr double kMostTopOfA = 0x1p92;

Expr OverRow(Op reduce, Expr x) { return Reduce(reduce, x, {-1}); }
Expr Count(Expr condition) { return OverRow(Op::kReduceSum, Cast(condition, DType::kF32)); }
Expr Below(Expr x, double bound) { return Apply(Op::kLess, x, bound); }
Expr Above(Expr x, double bound) { return Apply(Op::kGreater, x, bound); }
Expr Both(Expr a, Expr b) { return Apply(Op::kAnd, a, b); }

// Whether all weights of an output are zero or one power of two, as those of a lookup or a shift
// are. Plain fp32 is then exact where two parts, of 22 bits together, are not.
Expr OnlySelects(Expr weights, int64_t depth) {
  const Expr magnitudes = Apply(Op::kAbs, weights);
  const Expr top = Reduce(Op::kReduceMax, magnitudes, {depth});
  const Expr least = Reduce(
      Op::kReduceMin, Where(Above(magnitudes, 0), magnitudes, top.Literal(HUGE_VAL)), {depth});
  return Both(Apply(Op::kEqual, least, top),
              Apply(Op::kEqual, top, Apply(Op::kBinade, Apply(Op::kMax, top, 0x1p-126))));
}

struct ScaledRows {
  explicit ScaledRows(Expr x)
      : values(x),
        top(OverRow(Op::kReduceMax, Apply(Op::kAbs, x))),
        unit(Apply(Op::kBinade, Apply(Op::kMax, top, kLeastTop)) * (1 / kTop)),
        scale(Apply(Op::kReciprocal, unit)),
        magnitudes(Apply(Op::kAbs, x) * scale),
        // Scaling may round a value to zero.
        lossy_count(Count(Both(Below(magnitudes, kLossless), Above(Apply(Op::kAbs, x), 0)))) {}

  Expr Halves(double truncations = 0) const {
    const Expr scaled = PadToMultiple(values, kRun) * scale;
    const Expr high = Cast(scaled, DType::kF16);
    const Expr rest = scaled - Convert(high, DType::kF32);
    const Expr low = Cast(AgainstTruncation(rest, scaled, truncations), DType::kF16);
    const Dim& k = scaled.dim(2);
    const Expr runs =
        Reshape(Concat({high, low}, 2), {scaled.dim(0), scaled.dim(1), 2, FloorDiv(k, kRun), kRun});
    return Reshape(Transpose(runs, {0, 1, 3, 2, 4}), {scaled.dim(0), scaled.dim(1), k * 2});
  }

  Expr values, top, unit, scale, magnitudes, lossy_count;
};

// NaN wherever anything in the row of A, or in B, is not finite, and wherever B only selects.
Expr CheckedUnits(const ScaledRows& a, const ScaledRows& b) {
  const Expr nan = a.top.Literal(std::nan(""));
  const auto most = [](Expr x) { return Reduce(Op::kReduceMax, x, {0, 1}); };
  const Expr b_splits = Both(Below(b.top, HUGE_VAL), Apply(Op::kNot, OnlySelects(b.values, -1)));
  const Expr b_lossy = most(Where(b_splits, b.lossy_count, nan));
  const Expr b_small = most(Count(Both(Below(b.magnitudes, kLarge), Above(b.top, 0))));

  // Wherever B's small values lie, they take at most `mean` each from this sum.
  const auto length = static_cast<double>(a.values.dim(2).constant());
  const Expr mean = OverRow(Op::kReduceSum, a.magnitudes) * (1 / length);
  const Expr mass = OverRow(Op::kReduceSum, Apply(Op::kMin, a.magnitudes, mean));
  const Expr least_sum = Apply(Op::kRelu, mass - b_small * mean) * kLarge;
  const Expr most_loss =
      (a.lossy_count + b_lossy) * Cast(Above(a.top, 0), DType::kF32) * (kLoss * 2 * kTop);

  const Expr fits = Both(Below(a.top, kMostTopOfA),
                         Apply(Op::kOr, Above(a.top, kLeastTopOfA), Apply(Op::kEqual, a.top, 0)));
  return Where(Both(fits, Apply(Op::kLessOrEqual, most_loss, least_sum * kTolerance)), a.unit, nan);
}

}  // namespace

Expr PadToMultiple(Expr x, int64_t multiple) {
  Shape after(x.rank(), 0);
  after.back() = RoundUp(x.dim(-1).constant(), multiple) - x.dim(-1);
  return Pad(x, Shape(x.rank(), 0), after, x.Literal(0));
}

Expr AsTf32(Expr x, Op round) {
  const Expr magnitude = Apply(Op::kAbs, x);
  const Expr unit = Apply(Op::kBinade, Apply(Op::kMax, magnitude, 0x1p-126)) * 0x1p-10;
  const Expr rounded = Apply(Op::kSign, x) * Apply(round, magnitude / unit) * unit;
  return Where(Apply(Op::kLess, Apply(Op::kAbs, rounded), HUGE_VAL), rounded, x);
}

Expr AgainstTruncation(Expr rest, Expr whole, double truncations) {
  constexpr double kMeanLoss = 3.3e-8;  // 3/8 of the last place.
  if (truncations == 0) return rest;
  return Where(Apply(Op::kEqual, rest, 0), rest, rest + whole * (kMeanLoss * truncations));
}

Tf32Weights EnlargeForTf32(Expr weights, int64_t depth) {
  constexpr double kEnlargement = 0x1p24;
  // Enlarged, 2^20 products of such numbers have a finite sum.
  constexpr double kMostWeight = 0x1p19;
  constexpr double kMostInput = 0x1p40;
  const Expr top = Reduce(Op::kReduceMax, Apply(Op::kAbs, weights), {depth});
  const Expr of_output =
      Both(Below(top, kMostWeight), Apply(Op::kNot, OnlySelects(weights, depth)));
  const Expr splits = Reshape(
      Above(Reduce(Op::kReduceMin, Cast(of_output, DType::kF32), Range(0, weights.rank())), 0),
      {1});
  const auto if_split = [&](double then, double otherwise) {
    return Where(splits, weights.Literal(then), weights.Literal(otherwise));
  };
  return {weights * if_split(kEnlargement, 1),
          Concat({if_split(1 / kEnlargement, 1), if_split(kMostInput, 0)}, 0)};
}

Expr SplitTf32Gemm(Expr a, Expr weights) {
  // The low parts meet only the upper bits of `a`, which on average are this much too small.
  constexpr double kMeanShortfall = 3.5e-4;
  const int64_t multiple = kTileAlignment / ByteWidth(DType::kF32);
  const auto [b, range] = EnlargeForTf32(PadToMultiple(weights, multiple), -1);
  const Expr rest = (b - AsTf32(b, Op::kFloor)) * (1 + kMeanShortfall);
  // The large terms of a step are up to four instructions.
  const auto instructions = std::min<int64_t>(CeilDiv(b.dim(2).constant(), 8), 4);
  const Expr low =
      AsTf32(AgainstTruncation(rest, b, static_cast<double>(instructions + 1) / 2), Op::kRound);
  return a.builder().Emit(Op::kSplitTf32Gemm, {PadToMultiple(a, multiple), b, low, range},
                          attr::MatMul{.transpose_b = true});
}

Expr SplitFp16Gemm(Expr a, Expr b) {
  const ScaledRows left(a);
  const ScaledRows right(b);
  // Up to four steps share a sum. Each is six instructions, of which the large terms come last.
  const auto steps = static_cast<double>(std::min<int64_t>(CeilDiv(b.dim(2).constant(), kRun), 4));
  const int64_t multiple = kTileAlignment / ByteWidth(DType::kF32);
  return a.builder().Emit(Op::kSplitFp16Gemm,
                          {PadToMultiple(a, multiple), PadToMultiple(b, multiple), left.Halves(),
                           right.Halves(3 * steps - 1.5), CheckedUnits(left, right), right.unit},
                          attr::MatMul{.transpose_b = true});
}

}  // namespace opf
