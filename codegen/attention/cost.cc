#include "codegen/attention/cost.h"

#include <algorithm>

#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

double PeakFlopsPerUs(DType dtype, const PassOptions& options) {
  return options.device.matmul_flops_per_us(dtype, true) / (options.Splits(dtype) ? 3 : 1);
}

}  // namespace

Cost AttentionCost(const Region& region, const AttentionSchedule& schedule,
                   const PassOptions& options) {
  Cost cost = RooflineCost(region, PeakFlopsPerUs(schedule.dtype, options),
                           options.device.rates().attention.efficiency, options.device);
  // Masks may let it skip any number of tiles.
  if (schedule.key_range[3] != nullptr) cost.least_arithmetic_us = 0;
  return cost;
}

double PredictFewQueriesUs(const AttentionSchedule& attention, const DeviceDescription& device) {
  const Rates& rates = device.rates();
  const int64_t head_elements =
      attention.keys.rows * (attention.keys.columns + attention.values.columns);
  const int64_t head_bytes = head_elements * ByteWidth(attention.dtype);
  const double memory_us = device.MemoryUs(attention.heads * head_bytes);
  if (attention.vector_blocks == 0) return rates.chained_attention.start_us + memory_us;
  const auto heads_of_sm = static_cast<double>(CeilDiv(attention.heads * attention.vector_blocks,
                                                       device.multiprocessors)) /
                           attention.vector_blocks;
  const double head_cycles = static_cast<double>(head_bytes) / rates.gemm.intake_bytes_per_cycle +
                             static_cast<double>(head_elements * attention.queries.rows) /
                                 rates.attention.vector_elements_per_cycle;
  return rates.chained_vector_attention.start_us +
         (attention.vector_blocks > 1 ? rates.attention.cluster_us : 0) +
         std::max(memory_us, device.CyclesToUs(heads_of_sm * head_cycles));
}

double SavedBySkippingUs(const AttentionSizes& sizes, DType dtype, const PassOptions& options) {
  constexpr int64_t kTile = 128;
  const int64_t down = CeilDiv(sizes.queries, kTile);
  const auto tasks = static_cast<double>(sizes.heads * down);
  // The first wave of blocks takes as long as its longest one, unless keys are split among blocks.
  const double shortened =
      IsHalf(dtype) ? std::max(tasks - options.device.multiprocessors, 0.0) : tasks;
  const auto hidden_flops =
      static_cast<double>((down - 1) * kTile * kTile * (sizes.depth + sizes.width));
  return shortened * hidden_flops /
         (PeakFlopsPerUs(dtype, options) * options.device.rates().attention.efficiency);
}

double PredictCycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                     const DeviceDescription& device) {
  const AttentionRates& rates = device.rates().attention;
  const int sms = device.multiprocessors;
  const auto size = static_cast<double>(RoundUp(attention.keys.columns, 16) +
                                        RoundUp(attention.values.columns, 64));
  // For one group and one key: on tensor cores, and for its softmax.
  const double mma = size / 32;
  const double softmax = rates.softmax_key_cycles + rates.softmax_tile_cycles / tiling.keys;
  const double loads =
      2 * (size + tiling.biases * tiling.rows) / device.rates().gemm.l2_bytes_per_cycle;
  const int64_t waves = CeilDiv(CountTasks(attention, tiling), sms);
  const double groups = tiling.is_light() ? std::min<double>(static_cast<double>(waves), 2)
                                          : tiling.rows / 64.0 * tiling.shares;
  const double key = std::max({mma + softmax, groups * (std::max(mma, softmax) + 1),
                               loads * (tiling.is_light() ? groups : tiling.shares)});
  const int64_t own_keys =
      CeilDiv(attention.keys.rows, int64_t{tiling.keys} * tiling.shares) * tiling.keys;
  const double task = rates.task_cycles + key * static_cast<double>(own_keys) +
                      (tiling.shares - 1) * rates.share_cycles;
  return task * static_cast<double>(waves) / (tiling.is_light() ? groups : 1) +
         (tiling.is_light() ? 0 : device.rates().heavy_start_cycles);
}

double PredictTf32Cycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                         bool is_split, const DeviceDescription& device) {
  const AttentionRates& rates = device.rates().attention;
  const int sms = device.multiprocessors;
  const auto size = static_cast<double>(RoundUp(attention.keys.columns, 8) +
                                        RoundUp(attention.values.columns, 32));
  // For one group and one key: on tensor cores, and for all else.
  const double mma = size / 16 * (is_split ? 3 : 1);
  const double rest = is_split ? rates.split_key_cycles : rates.tf32_key_cycles;
  const double key = std::max(mma + rest, (mma + 5) * tiling.rows / 64);
  const int64_t keys =
      CeilDiv(CeilDiv(attention.keys.rows, tiling.keys), tiling.parts) * tiling.keys;
  const int64_t waves = CeilDiv(CountTasks(attention, tiling) * tiling.parts, sms);
  const int64_t partial_sums =
      attention.heads * attention.queries.rows * attention.values.columns * tiling.parts;
  return (rates.tf32_task_cycles + key * static_cast<double>(keys)) * static_cast<double>(waves) +
         (tiling.parts > 1 ? rates.join_cycles +
                                 static_cast<double>(partial_sums) / rates.joined_values_per_cycle
                           : 0);
}

}  // namespace opf
