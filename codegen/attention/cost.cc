#include "codegen/attention/cost.h"

#include <algorithm>

#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

double PeakFlopsPerUs(DType dtype, const PassOptions& options) {
  return options.device.matmul_flops_per_us(dtype, true) / (options.Splits(dtype) ? 3 : 1);
}

// Of all waves of tasks, and of the kernel that joins their parts.
double CyclesInParts(const AttentionSchedule& attention, const AttentionTiling& tiling,
                     double task_cycles, double key_cycles, const DeviceDescription& device) {
  const AttentionRates& rates = device.rates().attention;
  const int64_t keys =
      CeilDiv(CeilDiv(attention.keys.rows, tiling.keys), tiling.parts) * tiling.keys;
  const int64_t waves =
      CeilDiv(CountTasks(attention, tiling) * tiling.parts, TasksAtOnce(tiling, device));
  const int64_t partial_sums =
      attention.heads * attention.queries.rows * attention.values.columns * tiling.parts;
  const double join =
      rates.join_cycles + static_cast<double>(partial_sums) / rates.joined_values_per_cycle;
  return (task_cycles + key_cycles * static_cast<double>(keys)) * static_cast<double>(waves) +
         (tiling.parts > 1 ? join : 0);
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
  const int at_once =
      options.device.multiprocessors / (IsLargeHead(sizes.depth, sizes.width) ? 2 : 1);
  const double shortened = IsHalf(dtype) ? std::max(tasks - at_once, 0.0) : tasks;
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

double PredictStripCycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                          const DeviceDescription& device) {
  const AttentionRates& rates = device.rates().attention;
  const double depth = OwnDepth(attention, tiling);
  const double width = OwnWidth(attention, tiling);
  const auto rows = static_cast<double>(std::min<int64_t>(attention.queries.rows, tiling.rows));
  // With under 64 keys, tensor cores wait for the queries to be read again.
  const double mma = (depth * (64 + tiling.keys) / (2 * tiling.keys) + width) / 16;
  const double key = mma + rates.softmax_key_cycles + rates.softmax_tile_cycles / tiling.keys +
                     (tiling.splits_depth ? rates.exchange_key_cycles * rows / tiling.rows : 0);
  const double ends = rates.task_cycles +
                      2 * rows * depth / device.rates().gemm.intake_bytes_per_cycle +
                      (tiling.parts > 1 ? 4 : 2) * rows * width / rates.stored_bytes_per_cycle;
  return CyclesInParts(attention, tiling, ends, key, device) +
         rates.joined_part_cycles * static_cast<double>(tiling.parts - 1);
}

bool PaysToFuseLargeHeads(const AttentionSizes& sizes, DType dtype, bool has_masks,
                          const PassOptions& options) {
  constexpr int64_t kMostScoreBytes = 512 << 20;
  constexpr double kShareUnderMasks = 0.7;
  const DeviceDescription& device = options.device;
  const int64_t score_bytes = sizes.heads * sizes.queries * sizes.keys * ByteWidth(dtype);
  // So few queries are those of decoding, where it also leaves a cache's padding unread.
  if (sizes.queries <= kRowsOfStrip || score_bytes >= kMostScoreBytes) return true;
  const auto matmul_us = [&](int64_t size) {
    const int64_t bytes = sizes.heads * (sizes.queries + sizes.keys) * size * ByteWidth(dtype);
    return device.rates().launch_us +
           std::max(device.MemoryUs(bytes + score_bytes),
                    static_cast<double>(score_bytes * size) / PeakFlopsPerUs(dtype, options) /
                        device.rates().attention.unfused_efficiency);
  };
  const AttentionSchedule attention{.heads = sizes.heads,
                                    .queries = {.rows = sizes.queries, .columns = sizes.depth},
                                    .keys = {.rows = sizes.keys, .columns = sizes.depth},
                                    .values = {.rows = sizes.keys, .columns = sizes.width},
                                    .dtype = dtype};
  const double cycles = PredictStripCycles(attention, StripTilings(attention, options)[0], device);
  const bool skips = has_masks && SavedBySkippingUs(sizes, dtype, options) > 0;
  return device.rates().launch_us + device.CyclesToUs(cycles) * (skips ? kShareUnderMasks : 1) <
         matmul_us(sizes.depth) + device.StreamingUs(2 * score_bytes) + matmul_us(sizes.width);
}

double PredictTf32Cycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                         bool is_split, const DeviceDescription& device) {
  const AttentionRates& rates = device.rates().attention;
  const auto size = static_cast<double>(RoundUp(attention.keys.columns, 8) +
                                        RoundUp(attention.values.columns, 32));
  // For one group and one key: on tensor cores, and for all else.
  const double mma = size / 16 * (is_split ? 3 : 1);
  const double rest = is_split ? rates.split_key_cycles : rates.tf32_key_cycles;
  const double key = std::max(mma + rest, (mma + 5) * tiling.rows / 64);
  return CyclesInParts(attention, tiling, rates.tf32_task_cycles, key, device);
}

}  // namespace opf
