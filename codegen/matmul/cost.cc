#include "codegen/matmul/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/sizes/dim.h"

namespace opf {
namespace {

struct FormCosts {
  int64_t step;          // Elements along K.
  int64_t products;      // In 16-bit products of the same sizes.
  int64_t weight_bytes;  // For each element.
  int64_t most_columns;
  double least_step_us;  // Its instructions wait for each other.
};
constexpr auto kFormCosts = std::to_array<FormCosts>(
    {{64, 1, 2, 256, 0.1}, {32, 2, 4, 256, 0.1}, {32, 3, 4, 192, 0.2}, {32, 6, 8, 128, 0.42}});

constexpr double kTensorEfficiency = 0.72;
// What one multiprocessor can take in, and what all together get from L2.
constexpr double kBytesPerUsOfOne = 74e3;
constexpr double kL2BytesPerUs = 4e6;
constexpr double kExtraKernelUs = 1.5;
// A row kernel that splits makes several reductions, one after another.
constexpr double kSplittingUs = 6;

double Counted(int64_t count) { return static_cast<double>(count); }

double StreamedUs(const ProductProblem& problem, int64_t input_bytes, int64_t weight_bytes,
                  const DeviceDescription& device) {
  return (Counted(problem.m) * Counted((problem.n + problem.k) * input_bytes) +
          Counted(problem.n * problem.k * weight_bytes)) /
         device.bytes_per_us;
}

// If each multiprocessor gets one tile at most, which then binds the time.
double OneWaveUs(const ProductProblem& problem, const FormCosts& costs, int64_t parts,
                 const DeviceDescription& device) {
  const double rate = device.product_flops_per_us(DType::kF16, false) / device.multiprocessors;
  double best = HUGE_VAL;
  for (const int64_t rows : {64, 128}) {
    const int64_t across = device.multiprocessors / (parts * CeilDiv(problem.m, rows));
    if (across == 0) continue;
    const int64_t columns = RoundUp(CeilDiv(problem.n, across), 16);
    if (columns > costs.most_columns) continue;
    const int64_t loaded =
        std::min(rows, RoundUp(problem.m, 8)) * 128 + columns * costs.step * costs.weight_bytes;
    const double step_us =
        std::max({Counted(loaded) / kBytesPerUsOfOne, costs.least_step_us,
                  Counted(2 * rows * columns * costs.step * costs.products) / rate});
    const int64_t stored = std::min(rows, problem.m) * columns * (parts > 1 ? 4 : 128 / costs.step);
    best = std::min(best, step_us * Counted(CeilDiv(problem.k / parts, costs.step)) +
                              Counted(stored) / kBytesPerUsOfOne);
  }
  return best;
}

}  // namespace

ProductTime PredictProduct(const ProductProblem& problem, ProductForm form,
                           const DeviceDescription& device) {
  constexpr int64_t kMostParts = 128;
  constexpr int64_t kGrain = 64;
  const FormCosts& costs = kFormCosts[static_cast<size_t>(form)];
  const double flops = 2 * Counted(RoundUp(problem.m, 64)) * Counted(problem.n * problem.k);
  const double least_us =
      std::max(flops * Counted(costs.products) /
                   (device.product_flops_per_us(DType::kF16, false) * kTensorEfficiency),
               StreamedUs(problem, 128 / costs.step, costs.weight_bytes, device));
  ProductTime best{1, OneWaveUs(problem, costs, 1, device)};
  best.us = best.us == HUGE_VAL ? least_us : std::max(best.us, least_us);
  for (int64_t parts = 2; parts <= std::min(kMostParts, problem.k / kGrain); ++parts) {
    if (problem.k % (parts * kGrain) != 0) continue;
    // A thread loads its parts one after another.
    const double adding_us = (problem.has_row_kernel_behind ? 0.2 : kExtraKernelUs) +
                             0.06 * Counted(parts) +
                             Counted(4 * parts * problem.m * problem.n) / kL2BytesPerUs;
    const double us = std::max(OneWaveUs(problem, costs, parts, device), least_us) + adding_us;
    if (us < best.us) best = {parts, us};
  }
  if (form != ProductForm::kHalves) return best;
  const double pass_us = 4 * Counted(problem.m * problem.k) / device.bytes_per_us;
  best.us += problem.has_row_kernel_before ? kExtraKernelUs + pass_us : kSplittingUs + 2 * pass_us;
  return best;
}

double PredictPlainUs(const ProductProblem& problem, const DeviceDescription& device) {
  constexpr double kEfficiency = 0.75;
  return std::max(2 * Counted(problem.m) * Counted(problem.n * problem.k) /
                      (device.product_flops_per_us(DType::kF32, false) * kEfficiency),
                  StreamedUs(problem, 4, 4, device));
}

}  // namespace opf
