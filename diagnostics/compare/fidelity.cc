#include "diagnostics/compare/fidelity.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"

namespace opf {
namespace {

// A bin keeps a float's exponent and 6 bits of its mantissa.
constexpr uint32_t kBitsInBin = 17;
constexpr size_t kBins = size_t{1} << (31 - kBitsInBin);

size_t BinOf(double error) {
  return std::bit_cast<uint32_t>(static_cast<float>(std::min<double>(error, FLT_MAX))) >>
         kBitsInBin;
}

double MiddleOfBin(uint32_t bin) {
  return bin == 0 ? 0 : std::bit_cast<float>((2 * bin + 1) << (kBitsInBin - 1));
}

// 1 if there are no rows.
int64_t RowWidth(const Ints& sizes) {
  for (size_t axis = sizes.size(); axis-- > (sizes.size() > 1 ? 1 : 0);) {
    if (sizes[axis] > 1) return sizes[axis];
  }
  return 1;
}

double RankOf(double value) { return std::isnan(value) ? -HUGE_VAL : value; }

}  // namespace

Distance DistanceOf(std::span<const double> got, std::span<const double> wanted) {
  Distance distance;
  // Long doubles hold the square of any double.
  long double got_squares = 0;
  long double wanted_squares = 0;
  long double error_squares = 0;
  long double dot = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(got[i]) || !std::isfinite(wanted[i])) {
      if (got[i] != wanted[i] && !(std::isnan(got[i]) && std::isnan(wanted[i])))
        ++distance.wrong_kind;
      continue;
    }
    const long double ours = got[i];
    const long double theirs = wanted[i];
    got_squares += ours * ours;
    wanted_squares += theirs * theirs;
    error_squares += (ours - theirs) * (ours - theirs);
    dot += ours * theirs;
    distance.largest = std::max(distance.largest, std::abs(got[i] - wanted[i]));
    distance.scale = std::max(distance.scale, std::abs(wanted[i]));
  }
  if (error_squares == 0) return distance;
  distance.relative =
      static_cast<double>(std::sqrt(error_squares / (wanted_squares > 0 ? wanted_squares : 1)));
  distance.cosine =
      dot == 0 ? 0 : static_cast<double>(dot / std::sqrt(got_squares * wanted_squares));
  return distance;
}

std::optional<double> FidelityMeter::Share::value() const {
  if (trials == 0) return std::nullopt;
  return static_cast<double>(hits) / static_cast<double>(trials);
}

void FidelityMeter::AddRows(std::span<const double> got, std::span<const double> wanted,
                            int64_t width, int64_t k, Share& share) {
  if (width <= k) return;
  Ints columns = Range(0, width);
  for (size_t start = 0; start < got.size(); start += width) {
    const auto bring_forward = [&](std::span<const double> values) {
      std::ranges::nth_element(columns, columns.begin() + k - 1, {}, [&](int64_t column) {
        return std::pair(-RankOf(values[start + column]), column);
      });
    };
    bring_forward(wanted);
    // Whatever ties with the k-th is as right as that.
    const double least = RankOf(wanted[start + columns[k - 1]]);
    bring_forward(got);
    share.hits += std::ranges::count_if(std::span(columns).first(k), [&](int64_t column) {
      return RankOf(wanted[start + column]) >= least;
    });
    share.trials += k;
  }
}

Distance FidelityMeter::Add(const Tensor& got, const Tensor& wanted) {
  const std::vector<double> ours = got.ToVector<double>();
  const std::vector<double> theirs = wanted.ToVector<double>();
  Distance distance = DistanceOf(ours, theirs);
  if (distance.wrong_kind > 0) {
    distance.cosine = 0;
    distance.relative = distance.largest = HUGE_VAL;
  }
  ++samples_;
  cosines_ += distance.cosine;
  worst_ = {.relative = std::max(worst_.relative, distance.relative),
            .cosine = std::min(worst_.cosine, distance.cosine),
            .largest = std::max(worst_.largest, distance.largest),
            .wrong_kind = worst_.wrong_kind + distance.wrong_kind};
  histogram_.resize(kBins);
  histogram_[BinOf(HUGE_VAL)] += distance.wrong_kind;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (std::isfinite(ours[i]) && std::isfinite(theirs[i]))
      ++histogram_[BinOf(std::abs(ours[i] - theirs[i]))];
  }
  is_float_ = !IsInteger(got.dtype()) && got.dtype() != DType::kBool;
  if (is_float_) {
    AddRows(ours, theirs, RowWidth(got.sizes()), 1, top_1_);
    AddRows(ours, theirs, RowWidth(got.sizes()), k_, top_k_);
  } else {
    top_1_.hits += std::transform_reduce(ours.begin(), ours.end(), theirs.begin(), int64_t{0},
                                         std::plus(), std::equal_to());
    top_1_.trials += std::ssize(ours);
  }
  return distance;
}

double FidelityMeter::Percentile(double percent) const {
  const auto count = static_cast<double>(std::reduce(histogram_.begin(), histogram_.end()));
  auto left = static_cast<int64_t>(std::ceil(count * percent / 100));
  uint32_t bin = 0;
  for (; left > histogram_[bin]; ++bin) left -= histogram_[bin];
  return bin == BinOf(HUGE_VAL) ? worst_.largest : std::min(MiddleOfBin(bin), worst_.largest);
}

Fidelity FidelityMeter::Result() const {
  return {is_float_,
          worst_.cosine,
          cosines_ / static_cast<double>(samples_),
          top_1_.value(),
          top_k_.value(),
          {{"relative", worst_.relative},
           {"p50", Percentile(50)},
           {"p90", Percentile(90)},
           {"p99", Percentile(99)},
           {"max", worst_.largest}},
          worst_.wrong_kind};
}

std::vector<std::string> Shortfalls(const Fidelity& fidelity, const Thresholds& thresholds) {
  std::vector<std::string> phrases;
  if (fidelity.wrong_kind > 0)
    phrases.push_back(
        absl::StrFormat("%d elements differ in being NaN or infinite", fidelity.wrong_kind));
  const auto expect_at_least = [&](std::string_view what, std::optional<double> value,
                                   std::optional<double> least) {
    if (value && least && *value < *least)
      phrases.push_back(absl::StrFormat("%s is %.6g, below %g", what, *value, *least));
  };
  if (fidelity.is_float)
    expect_at_least("the cosine similarity", fidelity.least_cosine, thresholds.min_cosine);
  expect_at_least(fidelity.is_float ? "the top-1 agreement" : "the share of equal elements",
                  fidelity.top_1, thresholds.min_top_1);
  expect_at_least("the top-k agreement", fidelity.top_k, thresholds.min_top_k);
  for (const auto& [statistic, most] : thresholds.max_errors) {
    if (const double error = fidelity.errors.at(statistic); error > most)
      phrases.push_back(absl::StrFormat("the %s error is %.3g, above %g", statistic, error, most));
  }
  return phrases;
}

}  // namespace opf
