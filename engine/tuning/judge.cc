#include "engine/tuning/judge.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "support/parallel.h"

namespace opf {
namespace {

constexpr int64_t kJudgedAtOnce = int64_t{1} << 16;
// An element that moves this many times more than the inputs did is at a jump or a pole.
constexpr double kDiscontinuousGain = 50;

bool SameKind(double a, double b) {
  if (std::isfinite(a) || std::isfinite(b)) return std::isfinite(a) && std::isfinite(b);
  return a == b || (std::isnan(a) && std::isnan(b));
}

// Long doubles hold the square of any double.
struct Norm {
  long double squares = 0;
  double largest = 0;

  void Add(double value) {
    squares += static_cast<long double>(value) * value;
    largest = std::max(largest, std::abs(value));
  }
  void Add(const Norm& other) {
    squares += other.squares;
    largest = std::max(largest, other.largest);
  }
};

struct Tally {
  Norm reference, unfused, fused;
  int64_t not_finite = 0, wrong_kind = 0, overflowed = 0, near_discontinuity = 0;

  void Add(const Tally& other) {
    reference.Add(other.reference);
    unfused.Add(other.unfused);
    fused.Add(other.fused);
    not_finite += other.not_finite;
    wrong_kind += other.wrong_kind;
    overflowed += other.overflowed;
    near_discontinuity += other.near_discontinuity;
  }
};

std::vector<double> ReadChunk(const Tensor& tensor, int64_t chunk) {
  std::vector<double> values(std::min(kJudgedAtOnce, tensor.elements() - chunk * kJudgedAtOnce));
  tensor.Read<double>(chunk * kJudgedAtOnce, values);
  return values;
}

// A median, which poles cannot move.
double TypicalMagnitude(std::vector<double> values) {
  for (double& value : values) value = std::isnan(value) ? HUGE_VAL : std::abs(value);
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return std::isfinite(*middle) ? *middle : 0;
}

// For each element, how far noise moves the reference if it is discontinuous there, and else 0.
std::vector<double> Jumps(const Contest& contest, const Sensitivity& sensitivity, int64_t chunk,
                          const std::vector<double>& reference) {
  std::vector<double> jumps(reference.size());
  if (sensitivity.references.empty()) return jumps;
  const double typical = TypicalMagnitude(reference);
  const double smooth = IsFloat(contest.fused.dtype()) ? kDiscontinuousGain * sensitivity.noise : 0;
  for (const Tensor& other : sensitivity.references) {
    const std::vector<double> moved = ReadChunk(other, chunk);
    for (size_t i = 0; i < jumps.size(); ++i) {
      const double distance = std::abs(moved[i] - reference[i]);
      if (!SameKind(moved[i], reference[i])) jumps[i] = HUGE_VAL;
      if (distance > smooth * std::max(std::abs(reference[i]), typical))
        jumps[i] = std::max(jumps[i], distance);
    }
  }
  return jumps;
}

Tally TallyChunk(const Contest& contest, const Sensitivity& sensitivity, int64_t chunk) {
  const std::vector<double> reference = ReadChunk(contest.reference, chunk);
  const std::vector<double> unfused = ReadChunk(contest.unfused, chunk);
  const std::vector<double> fused = ReadChunk(contest.fused, chunk);
  const std::vector<double> jumps = Jumps(contest, sensitivity, chunk, reference);
  Tally tally;
  for (size_t i = 0; i < reference.size(); ++i) {
    const bool differs = fused[i] != reference[i] || unfused[i] != reference[i];
    if (differs && jumps[i] > 0 &&
        (std::isinf(jumps[i]) || std::abs(fused[i] - reference[i]) <= 4 * jumps[i])) {
      ++tally.near_discontinuity;
    } else if (std::isfinite(reference[i]) && std::isfinite(unfused[i]) &&
               std::isfinite(fused[i])) {
      tally.reference.Add(reference[i]);
      tally.unfused.Add(unfused[i] - reference[i]);
      tally.fused.Add(fused[i] - reference[i]);
    } else {
      ++tally.not_finite;
      const double rounded = RoundTo(contest.fused.dtype(), reference[i]);
      if (!SameKind(fused[i], unfused[i]) && !SameKind(fused[i], rounded)) ++tally.wrong_kind;
      if (std::isfinite(rounded) && !std::isfinite(unfused[i])) ++tally.overflowed;
    }
  }
  return tally;
}

Deviation DeviationOf(const Norm& difference, const Norm& reference) {
  const long double scale = reference.squares > 0 ? reference.squares : 1;
  return {static_cast<double>(std::sqrt(difference.squares / scale)), difference.largest};
}

std::pair<Verdict, std::string> Decide(const Judgement& judged, const Tally& tally,
                                       int64_t elements) {
  const auto& [unfused, fused, tolerance] =
      std::tie(judged.unfused, judged.fused, judged.tolerance);
  if (tally.wrong_kind > 0) {
    return {Verdict::kMismatch,
            absl::StrFormat("%d elements differ in being NaN or infinite", tally.wrong_kind)};
  }
  if (fused.error > 2 * unfused.error && fused.error >= tolerance) {
    return {Verdict::kMismatch, absl::StrFormat("the error %.2g is over twice the unfused %.2g",
                                                fused.error, unfused.error)};
  }
  const double scale = tally.reference.largest > 0 ? tally.reference.largest : 1;
  if (fused.largest > 4 * unfused.largest && fused.largest >= 10 * tolerance * scale) {
    return {Verdict::kMismatch,
            absl::StrFormat("one element is off by %.2g, and unfused by at most %.2g",
                            fused.largest, unfused.largest)};
  }
  if (unfused.error > 100 * tolerance) {
    return {Verdict::kInconclusive,
            absl::StrFormat("the unfused result is itself off by %.2g", unfused.error)};
  }
  if (2 * (tally.overflowed + tally.near_discontinuity) > elements) {
    return {Verdict::kInconclusive, "most elements overflow, or lie at a discontinuity"};
  }
  return {Verdict::kPassed, ""};
}

}  // namespace

std::string_view Name(Verdict verdict) {
  if (verdict == Verdict::kPassed) return "passed";
  return verdict == Verdict::kMismatch ? "mismatch" : "inconclusive";
}

double Tolerance(DType dtype, Precision precision) {
  if (dtype == DType::kF32 && precision == Precision::kTf32) return 5e-4;
  if (dtype == DType::kF16 || (dtype == DType::kF32 && precision == Precision::kFp16)) return 1e-3;
  if (dtype == DType::kBF16 || (dtype == DType::kF32 && precision == Precision::kBf16)) return 8e-3;
  if (dtype == DType::kF64) return 1e-13;
  return dtype == DType::kF32 ? 2e-6 : 0;
}

Judgement Judge(const Contest& contest, double tolerance, const Sensitivity& sensitivity) {
  const int64_t elements = contest.reference.elements();
  std::vector<Tally> chunks(CeilDiv(elements, kJudgedAtOnce));
  ParallelFor(std::ssize(chunks),
              [&](int64_t chunk) { chunks[chunk] = TallyChunk(contest, sensitivity, chunk); });
  Tally tally;
  for (const Tally& chunk : chunks) tally.Add(chunk);
  Judgement judged{.tolerance = tolerance,
                   .unfused = DeviationOf(tally.unfused, tally.reference),
                   .fused = DeviationOf(tally.fused, tally.reference),
                   .not_finite = tally.not_finite,
                   .near_discontinuity = tally.near_discontinuity};
  std::tie(judged.verdict, judged.reason) = Decide(judged, tally, elements);
  return judged;
}

}  // namespace opf
