#include "codegen/matmul/packed_tilings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

double PredictPackedUs(const GemmProblem& problem, const PackedTiling& tiling,
                       const DeviceDescription& device) {
  // Of the tensor cores' rate, which only wgmma reaches.
  constexpr double kMmaShare = 0.55;
  constexpr double kDecodesPerCycle = 48;
  const GemmRates& rates = device.rates().gemm;
  const auto weights = static_cast<double>(tiling.columns * problem.step_elements());
  const double rows = tiling.rows;
  const double step =
      std::max({2 * weights * rows / (kMmaShare * device.architecture().tensor_flops_per_cycle) +
                    weights / kDecodesPerCycle,
                weights * rows * 2 / tiling.warp_columns / rates.shared_bytes_per_cycle,
                tiling.stage_bytes / (tiling.blocks(problem) < device.multiprocessors / 2
                                          ? rates.intake_bytes_per_cycle
                                          : rates.l2_bytes_per_cycle)});
  const auto waves = static_cast<double>(CeilDiv(tiling.blocks(problem), device.multiprocessors));
  const double loop = std::max(step * waves, rates.load_latency_cycles / (tiling.stages - 1));
  return device.CyclesToUs(2 * rates.load_latency_cycles +
                           loop * static_cast<double>(problem.steps()));
}

}  // namespace

std::string PackedTiling::ToString() const {
  return absl::StrCat("mma.sync, ", rows, " x ", columns, " tiles, ", threads(), " threads, ",
                      stages, " stages");
}

std::vector<PackedTiling> ChoosePackedTilings(const GemmProblem& problem,
                                              const DeviceDescription& device) {
  constexpr int kMostStages = 6;
  const int room = device.architecture().portable_shared_bytes;
  const auto most_rows = static_cast<int>(std::clamp<int64_t>(PowerOfTwoAtLeast(problem.m), 8, 64));
  std::vector<PackedTiling> tilings;
  for (int rows = most_rows; rows >= std::min(most_rows, 16); rows /= 2) {
    for (const auto [columns, warp_columns] : {std::pair(128, 32), {64, 16}, {64, 32}, {32, 16}}) {
      const auto stage_bytes =
          static_cast<int>(columns * kStepBytes + int64_t{rows} * 2 * problem.step_elements());
      PackedTiling tiling{rows, columns, warp_columns, std::min(room / stage_bytes, kMostStages),
                          stage_bytes};
      if (tiling.stages < 2 || columns < problem.column_grain) continue;
      tiling.time_us = PredictPackedUs(problem, tiling, device);
      tilings.push_back(tiling);
    }
  }
  std::ranges::stable_sort(tilings, {}, &PackedTiling::time_us);
  return tilings;
}

}  // namespace opf
