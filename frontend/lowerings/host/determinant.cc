#include <algorithm>
#include <cmath>

#include "frontend/lowerings/host/steps.h"

namespace opf {
namespace {

// Gaussian elimination with partial pivoting.
double Determinant(std::vector<std::vector<double>> rows) {
  double product = 1;
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto rest = std::span(rows).subspan(i);
    const auto pivot =
        std::ranges::max_element(rest, {}, [i](const auto& row) { return std::abs(row[i]); });
    if (pivot != rest.begin()) {
      pivot->swap(rows[i]);
      product = -product;
    }
    product *= rows[i][i];
    if (rows[i][i] == 0) continue;
    for (std::vector<double>& row : rest.subspan(1)) {
      const double factor = row[i] / rows[i][i];
      for (size_t j = i; j < row.size(); ++j) row[j] -= factor * rows[i][j];
    }
  }
  return product;
}

}  // namespace

Tensor Determinants(const Tensor& matrices) {
  const int64_t size = matrices.sizes().back();
  const Ints batch(matrices.sizes().begin(), matrices.sizes().end() - 2);
  std::vector<double> results(Product(batch));
  std::vector<std::vector<double>> rows(size, std::vector<double>(size));
  for (int64_t i = 0; i < std::ssize(results); ++i) {
    for (int64_t row = 0; row < size; ++row)
      matrices.Read<double>((i * size + row) * size, rows[row]);
    results[i] = Determinant(rows);
  }
  return Tensor::Of(matrices.dtype(), batch, results);
}

}  // namespace opf
