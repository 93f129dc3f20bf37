#include <cmath>
#include <numeric>

#include "ir/eval/primitives.h"

namespace opf {

Tensor EvaluateRowStatistics(const Tensor& x, const attr::Norm& norm, const Ints& sizes) {
  const std::vector<double> values = x.ToVector<double>();
  const int64_t length = x.sizes().back();
  std::vector<double> statistics;
  for (auto row = values.begin(); row != values.end(); row += length) {
    const auto count = static_cast<double>(length);
    const double mean = norm.centers ? std::accumulate(row, row + length, 0.0) / count : 0;
    const double squares = std::accumulate(row, row + length, 0.0, [&](double sum, double value) {
      return sum + (value - mean) * (value - mean);
    });
    statistics.insert(statistics.end(), {mean, 1 / std::sqrt(squares / count + norm.epsilon)});
  }
  return Tensor::Of(DType::kF32, sizes, statistics);
}

Tensor EvaluateStandardized(const Tensor& x, const Tensor& statistics) {
  std::vector<double> values = x.ToVector<double>();
  const std::vector<double> pairs = statistics.ToVector<double>();
  for (size_t i = 0, length = x.sizes().back(); i < values.size(); ++i)
    values[i] = (values[i] - pairs[i / length * 2]) * pairs[i / length * 2 + 1];
  return Tensor::Of(DType::kF32, x.sizes(), values);
}

}  // namespace opf
