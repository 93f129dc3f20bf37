#include "codegen/attention/tilings.h"

#include <algorithm>

#include "codegen/attention/cost.h"
#include "codegen/matmul/tilings.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/tiling_search.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

using enum AttentionTiling::Loop;

constexpr int64_t kMostParts = 32;

// In the order of their cycles, without those that take over `slack` times the first's.
template <class Cycles>
std::vector<AttentionTiling> Fastest(std::vector<AttentionTiling> tilings, double slack,
                                     Cycles cycles) {
  std::ranges::stable_sort(tilings, {}, cycles);
  const double hopeless = slack * cycles(tilings[0]);
  std::erase_if(tilings, [&](const AttentionTiling& tiling) { return cycles(tiling) > hopeless; });
  return tilings;
}

// Too few tasks to fill the GPU each take a part of the keys, and a second kernel joins the parts.
AttentionTiling InParts(const AttentionSchedule& attention, AttentionTiling tiling, int sms) {
  // The second kernel takes about as long as this many keys do.
  const int64_t least_saved = IsHalf(attention.dtype) ? 384 : 64;
  const int64_t keys = attention.keys.rows;
  const int64_t at_once = int64_t{sms} * (tiling.wgmma() ? 2 : 3);
  const int64_t parts = std::clamp<int64_t>(at_once / CountTasks(attention, tiling), 1,
                                            std::min(CeilDiv(keys, tiling.keys), kMostParts));
  if (keys - keys / parts >= least_saved) tiling.parts = parts;
  return tiling;
}

// Adds it, and the same with its best number of parts.
template <class Cycles>
void AddWithParts(AttentionTiling tiling, int64_t most_parts, Cycles cycles,
                  std::vector<AttentionTiling>& tilings) {
  AttentionTiling best = tilings.emplace_back(tiling);
  for (tiling.parts = 2; tiling.parts <= most_parts; ++tiling.parts)
    best = std::ranges::min(best, tiling, {}, cycles);
  if (best.parts > 1) tilings.push_back(best);
}

// As deep as shared memory allows, or nothing.
std::optional<AttentionTiling> WithStages(const AttentionSchedule& attention,
                                          AttentionTiling tiling,
                                          const Architecture& architecture) {
  const int room =
      tiling.is_light() ? architecture.paired_shared_bytes : architecture.block_shared_bytes;
  for (const auto& [query_stages, stages, boxes] :
       {std::array{3, 3, 2}, {2, 3, 2}, {2, 2, 2}, {2, 2, 1}, {1, 2, 2}, {1, 2, 1}}) {
    // A task of one tile is over too soon for the next one's queries to arrive meanwhile.
    if (query_stages > 2 && attention.keys.rows > tiling.keys) continue;
    tiling.query_stages = query_stages;
    tiling.stages = tiling.shares > 1 ? 2 * tiling.shares : stages;
    tiling.boxes = tiling.is_light() ? 1 : boxes;
    if (tiling.splits_depth && 16 * tiling.keys * ByteWidth(DType::kF32) > boxes * kBoxBytes)
      continue;
    if (SharedBytes(attention, tiling, /*is_split=*/false) <= room) return tiling;
  }
  return std::nullopt;
}

// Tiles of equal width, unless the run chooses the keys.
int FittedKeys(const AttentionSchedule& attention, int most, const PassOptions& options) {
  const int64_t keys = attention.keys.rows;
  if (options.takes_sizes || (attention.key_range[0] != nullptr && keys > most))
    return keys <= 64 ? 64 : most;
  return static_cast<int>(EvenPart(keys, most, 16));
}

// A thread has the sums of its values, its scores, and its weights.
bool FitsRegisters(const AttentionSchedule& attention, const AttentionTiling& tiling) {
  const int64_t sums = RoundUp(OwnWidth(attention, tiling), PanelBytes(attention) / 2) / 2;
  return sums + tiling.keys / 2 + tiling.keys / 4 <=
         (tiling.rows * tiling.shares == 128 ? 176 : 128);
}

// With too few rows to fill the GPU, the groups of a block share out the keys instead.
std::optional<AttentionTiling> WithSharedRows(const AttentionSchedule& attention, int biases,
                                              const PassOptions& options) {
  const int64_t tasks = attention.heads * CeilDiv(attention.queries.rows, 64);
  if (tasks > 2 * int64_t{options.device.multiprocessors} || HasFewQueries(attention) ||
      attention.keys.rows <= 128)
    return std::nullopt;
  for (const int most : {128, 64}) {
    const int keys = FittedKeys(attention, most, options);
    const auto staged = WithStages(
        attention, {.loop = kHopper, .rows = 64, .keys = keys, .biases = biases, .shares = 2},
        options.device.architecture());
    if (staged && FitsRegisters(attention, *staged)) return staged;
  }
  return std::nullopt;
}

// The model does not tell which order of the steps is faster, so the best tilings come in several.
std::vector<AttentionTiling> WithOrders(std::vector<AttentionTiling> tilings) {
  constexpr size_t kMostTilings = 8;
  for (size_t i = 0, best = std::min<size_t>(tilings.size(), 2); i < best; ++i) {
    for (const auto& [takes_turns, awaits_sum] :
         {std::pair(false, true), {true, false}, {true, true}}) {
      AttentionTiling other = tilings[i];
      other.takes_turns = takes_turns;
      other.awaits_sum = awaits_sum;
      if (tilings.size() < kMostTilings && (!takes_turns || other.rows > 64))
        tilings.push_back(other);
    }
  }
  return tilings;
}

std::vector<AttentionTiling> HopperAttentionTilings(const AttentionSchedule& attention,
                                                    const PassOptions& options) {
  const DeviceDescription& device = options.device;
  const int sms = device.multiprocessors;
  // Larger heads leave no room for them.
  const bool has_room = std::max(attention.keys.columns, attention.values.columns) <= 128;
  const int biases = has_room ? static_cast<int>(attention.biases.size()) : 0;
  std::vector<AttentionTiling> tilings;
  for (const int rows : {64, 128, 192}) {
    if (rows > 64 && !tilings.empty() && HasFewQueries(attention)) break;
    for (const int keys :
         {FittedKeys(attention, 128, options), FittedKeys(attention, 64, options)}) {
      const auto staged =
          WithStages(attention, {.loop = kHopper, .rows = rows, .keys = keys, .biases = biases},
                     device.architecture());
      if (!staged || !FitsRegisters(attention, *staged)) continue;
      tilings.push_back(HasFewQueries(attention) ? InParts(attention, *staged, sms) : *staged);
      // Narrow tiles waste less at the ends of short ranges.
      if (rows > 64 || HasFewQueries(attention) || keys <= 64) break;
    }
  }
  if (const auto shared = WithSharedRows(attention, biases, options)) tilings.push_back(*shared);
  return WithOrders(Fastest(std::move(tilings), 1.5, [&](const AttentionTiling& tiling) {
    return PredictCycles(attention, tiling, device);
  }));
}

// With as many keys in a tile as fit.
std::optional<AttentionTiling> InStrips(const AttentionSchedule& attention, int strips,
                                        bool splits_depth, const PassOptions& options) {
  for (const int most : {64, 48, 32}) {
    const auto staged = WithStages(attention,
                                   {.loop = kHopper,
                                    .rows = kRowsOfStrip,
                                    .keys = std::min(FittedKeys(attention, most, options), most),
                                    .strips = strips,
                                    .splits_depth = splits_depth},
                                   options.device.architecture());
    if (staged && FitsRegisters(attention, *staged)) return staged;
  }
  return std::nullopt;
}

std::vector<AttentionTiling> PortableAttentionTilings(const AttentionSchedule& attention, int sms) {
  const int64_t row_bytes =
      std::max(attention.keys.columns, attention.values.columns) * ByteWidth(attention.dtype);
  const int keys = row_bytes <= 256 && IsHalf(attention.dtype) ? 64 : row_bytes <= 512 ? 32 : 16;
  std::vector<AttentionTiling> tilings = {InParts(attention, {kPortable, 64, keys}, sms)};
  if (HasFewQueries(attention)) return tilings;
  if (tilings[0].parts > 1) tilings.push_back({kPortable, 32, keys});
  if (tilings[0].parts == 1 && row_bytes <= 256) tilings.push_back({kPortable, 128, keys});
  return tilings;
}

// For each height of task, its best number of parts and none.
std::vector<AttentionTiling> Tf32AttentionTilings(const AttentionSchedule& attention, bool is_split,
                                                  const DeviceDescription& device) {
  constexpr int64_t kMostTf32Parts = 8;
  const auto cycles = [&](const AttentionTiling& tiling) {
    return PredictTf32Cycles(attention, tiling, is_split, device);
  };
  const int keys = std::max(attention.keys.columns, attention.values.columns) <= 64 ? 64 : 32;
  std::vector<AttentionTiling> tilings;
  for (const int rows : {128, 64}) {
    AttentionTiling tiling{.loop = kTf32, .rows = rows, .keys = keys, .stages = 3};
    if (SharedBytes(attention, tiling, is_split) > device.architecture().block_shared_bytes)
      tiling.stages = 2;
    AddWithParts(tiling, kMostTf32Parts, cycles, tilings);
  }
  return Fastest(std::move(tilings), 1.35, cycles);
}

// A thread loads as many pairs of keys at once as it has, and as its registers hold.
AttentionTiling VectorAttentionTiling(const AttentionSchedule& attention) {
  const int64_t row_bytes =
      std::max(attention.keys.columns, attention.values.columns) * ByteWidth(attention.dtype);
  const int64_t lanes = std::max<int64_t>(PowerOfTwoAtLeast(row_bytes / kVectorBytes), 4);
  const int64_t at_once = 2 * int64_t{kVectorAttentionThreads} / lanes * attention.vector_blocks;
  // A cache of 2,048 and one new key must not take a second pass.
  const int64_t all = CeilDiv(attention.keys.rows, at_once);
  const int64_t pairs = EvenPart(all, attention.queries.rows <= 2 ? 5 : 2);
  return {.loop = kVectors,
          .rows = static_cast<int>(attention.queries.rows),
          .keys = static_cast<int>(pairs * at_once),
          .cluster = attention.vector_blocks};
}

}  // namespace

int SharedBytes(const AttentionSchedule& attention, const AttentionTiling& tiling, bool is_split) {
  if (tiling.uses_vectors()) return 0;
  const auto row_bytes = [&](int64_t columns) {
    return static_cast<int>(RoundUp(columns * ByteWidth(attention.dtype),
                                    tiling.uses_tma() ? PanelBytes(attention) : kStepBytes));
  };
  const int key_bytes = row_bytes(OwnDepth(attention, tiling));
  const int value_bytes = row_bytes(OwnWidth(attention, tiling));
  const int keys = tiling.stages * tiling.keys * (is_split && tiling.wgmma() ? 2 : 1);
  const int share_bytes = 128 * (value_bytes + kVectorBytes + 8);
  const int brief_bytes =
      tiling.uses_tma() ? 48 + (attention.key_range[0] != nullptr ? 8 * tiling.rows : 0) : 0;
  return (tiling.shares - 1) * share_bytes + tiling.query_stages * brief_bytes +
         tiling.query_stages * tiling.rows * key_bytes + keys * (key_bytes + value_bytes) +
         tiling.stages * tiling.biases * tiling.rows *
             static_cast<int>(RoundUp(int64_t{2} * tiling.keys, kStepBytes)) +
         tiling.rows / 16 * tiling.shares * tiling.boxes * kBoxBytes +
         (tiling.wgmma() ? kBarrierBytes : 0);
}

int64_t CountTasks(const AttentionSchedule& attention, const AttentionTiling& tiling) {
  return attention.heads * CeilDiv(attention.queries.rows, tiling.rows);
}

int64_t TasksAtOnce(const AttentionTiling& tiling, const DeviceDescription& device) {
  return std::max(device.multiprocessors * (tiling.is_light() ? 2 : 1) / tiling.strips, 1);
}

std::vector<AttentionTiling> StripTilings(const AttentionSchedule& attention,
                                          const PassOptions& options) {
  const auto cycles = [&](const AttentionTiling& tiling) {
    return PredictStripCycles(attention, tiling, options.device);
  };
  std::vector<AttentionTiling> tilings;
  for (const auto& [strips, splits_depth] :
       {std::pair(1, false), {2, false}, {4, false}, {2, true}, {4, true}}) {
    if (splits_depth && attention.keys.columns <= kMostOfSmallHead) break;
    const auto tiling = InStrips(attention, strips, splits_depth, options);
    if (!tiling) continue;
    // The parts of more tasks would take much memory, and save little.
    const bool has_few = CountTasks(attention, *tiling) <= 2 * TasksAtOnce(*tiling, options.device);
    AddWithParts(*tiling, has_few ? kMostParts : 1, cycles, tilings);
  }
  return WithOrders(Fastest(std::move(tilings), 1.2, cycles));
}

std::vector<AttentionTiling> ChooseAttentionTilings(const Region& region,
                                                    const AttentionSchedule& attention,
                                                    const PassOptions& options) {
  constexpr int64_t kWidestTf32Head = 128;
  if (attention.vector_blocks > 0) return {VectorAttentionTiling(attention)};
  // TMA counts a head's start in 31 bits.
  const auto is_in_reach = [](const Value* value) {
    return value->type.bytes() / kTileAlignment <= INT32_MAX;
  };
  if (options.uses_wgmma() && IsHalf(attention.dtype) &&
      std::ranges::all_of(region.inputs, is_in_reach) && is_in_reach(region.outputs[0])) {
    return attention.has_large_heads() ? StripTilings(attention, options)
                                       : HopperAttentionTilings(attention, options);
  }
  if (attention.has_large_heads()) {
    throw Unsupported("attention with heads of over ", kMostOfSmallHead,
                      " elements takes tensors of up to 32 GiB. ",
                      SpellOption("disable-emitter", "attention"), " runs it unfused");
  }
  if (options.uses_wgmma() && !IsHalf(attention.dtype) && !HasFewQueries(attention) &&
      std::max(attention.keys.columns, attention.values.columns) <= kWidestTf32Head) {
    return Tf32AttentionTilings(attention, options.Splits(attention.dtype), options.device);
  }
  return PortableAttentionTilings(attention, options.device.multiprocessors);
}

}  // namespace opf
