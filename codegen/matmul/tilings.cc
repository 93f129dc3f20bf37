#include "codegen/matmul/tilings.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "codegen/emitters.h"

namespace opf {
namespace {

using enum Tiling::Pairing;

constexpr int kPieceBytes = 2304;
constexpr int kHopperMostStages = 16;
// All that some GPUs after sm_80 have.
constexpr int kPortableSharedBytes = 96 << 10;
constexpr int kPortableMostStages = 4;

int StageBytes(const Tiling& tiling) {
  return (tiling.rows + tiling.columns * (tiling.has_parts ? 2 : 1)) * static_cast<int>(kStepBytes);
}

// For the sums on their way out of the warps, and for barriers.
int HopperReservedBytes(const Tiling& tiling) {
  return 4 * tiling.consumers() * (tiling.boxes > 0 ? tiling.boxes * kBoxBytes : kPieceBytes) +
         kBarrierBytes;
}

// Two for each warp, or four where that costs no stage which is needed. A residual needs one for
// each box of the tile.
Tiling WithBoxes(Tiling tiling, const Schedule& schedule, int multiprocessors) {
  constexpr int kLeastStages = 3;
  constexpr int kEnoughStages = 5;
  const auto& product = std::get<TileSchedule>(schedule.form);
  const std::optional<TensorMap>& result = product.result;
  const int sums_per_thread = tiling.rows * tiling.columns / (128 * tiling.groups);
  if (!result ||
      tiling.columns / product.sums_per_result() * ByteWidth(result->dtype) < kStepBytes ||
      sums_per_thread * schedule.instructions > 2 * kMaxUnrolledInstructions) {
    return tiling;
  }
  if (tiling.is_light && tiling.columns <= 64 && CountTiles(product, tiling) <= multiprocessors)
    return tiling;
  Tiling roomy = tiling;
  tiling.boxes = 2;
  roomy.boxes = 4;
  if (product.residual) {
    Tiling staged = tiling;
    staged.stages_residual = true;
    staged.boxes = static_cast<int>(
        tiling.rows / tiling.groups / 64 *
        CeilDiv(tiling.columns / product.sums_per_result() * ByteWidth(result->dtype), kStepBytes));
    if (staged.stages() >= kLeastStages) return staged;
  }
  return roomy.stages() >= std::min(tiling.stages(), kEnoughStages) ? roomy : tiling;
}

double PredictCycles(const Schedule& schedule, const Tiling& tiling, int multiprocessors) {
  constexpr double kSharedBytesPerCycle = 128;
  constexpr double kL2BytesPerCycle = 33;
  constexpr double kInstructionsPerCycle = 80;
  constexpr double kInputBytesPerCycle = 47;  // From L2, or from the other block of a pair.
  constexpr double kLatencyCycles = 1200;
  constexpr double kTileCycles = 1400;
  constexpr double kTf32PartsCycles = 750;  // Of a step, whose instructions wait for each other.
  const auto& product = std::get<TileSchedule>(schedule.form);
  const double rows = tiling.rows;
  const double columns = tiling.columns;
  const double wgmmas = rows / 64 * (product.has_parts() ? 12 : product.is_split() ? 6 : 4);
  const double loaded_rows =
      (tiling.pairing == kSideBySide ? rows / 2 : rows) +
      (tiling.pairing == kStacked ? columns / 2 : columns) * (tiling.has_parts ? 2 : 1);
  const int64_t tiles = CountTiles(product, tiling);
  const double busy_share = std::min(1.0, static_cast<double>(tiles) / multiprocessors);
  const double unloaded_rows =
      std::max<double>(rows - static_cast<double>(RoundUp(product.m, 8)), 0);
  const double step = std::max(
      {tiling.has_parts ? std::max(wgmmas * columns / 2, kTf32PartsCycles) : wgmmas * columns / 2,
       (wgmmas * ((tiling.has_parts ? 22 : 64) + columns) * 32 + StageBytes(tiling)) /
           kSharedBytesPerCycle,
       (loaded_rows - unloaded_rows / tiling.cluster()) * kStepBytes * busy_share /
           kL2BytesPerCycle,
       (StageBytes(tiling) - unloaded_rows * kStepBytes) / kInputBytesPerCycle,
       kLatencyCycles / std::max(tiling.stages() - 1, 1)});
  const double loop = step * static_cast<double>(CountSteps(product));
  const bool has_pieces = tiling.boxes == 0 && !(tiling.is_light && product.result);
  const bool loads_residual = product.residual && !tiling.stages_residual;
  const double epilogue =
      rows * columns * (schedule.instructions + (has_pieces ? 8 : 0) + (loads_residual ? 8 : 0)) /
      kInstructionsPerCycle;
  const auto waves = static_cast<double>(CeilDiv(tiles, multiprocessors));
  const double start = tiling.is_light ? 0 : kHeavyStartCycles;
  // One group alone has half the threads for its epilogue. Two light blocks take turns by chance.
  const bool overlaps = tiling.groups == 1 || tiling.is_light;
  double further_tile = overlaps ? std::max(loop, loop / 2 + epilogue) : loop + epilogue;
  // So short a loop hides neither a tile's start nor TMA's time for each row.
  if (CountSteps(product) <= 2) further_tile = std::hypot(further_tile, kTileCycles + 10 * rows);
  return start + (waves - 1) * further_tile + loop + 2 * epilogue / tiling.groups;
}

// Tiles come in pairs unless that leaves one of a pair idle.
Tiling Paired(Tiling tiling, const TileSchedule& product) {
  if (tiling.is_light) return tiling;
  if (CeilDiv(product.n, tiling.columns) % 2 == 0) tiling.pairing = kSideBySide;
  if (CeilDiv(product.m, tiling.rows) % 2 == 0 &&
      (tiling.pairing == kNone || tiling.columns >= tiling.rows)) {
    tiling.pairing = kStacked;
  }
  return tiling;
}

// All blocks would otherwise ask the same few slices of L2 for a small B, again and again.
Tiling KeepingB(Tiling tiling, const TileSchedule& product, int multiprocessors) {
  const int64_t steps = CountSteps(product);
  const int64_t stages = tiling.stages() - tiling.stages() % steps;
  if (product.n <= int64_t{tiling.columns} * (tiling.pairing == kSideBySide ? 2 : 1) &&
      product.operands[1].matrices == 1 && stages >= std::min(tiling.stages(), 4) &&
      CountTiles(product, tiling) > int64_t{multiprocessors} * (tiling.is_light ? 2 : 1)) {
    tiling.kept_steps = static_cast<int>(steps);
  }
  return tiling;
}

// A thread holds up to 192 sums, 96 twice over, or 80 twice beside the parts of A. Beside 192, only
// a short epilogue has room.
std::vector<Tiling> WidestTilings(const Schedule& schedule, int multiprocessors) {
  const auto& product = std::get<TileSchedule>(schedule.form);
  const auto heavy = [&](int rows, int columns, int groups) {
    return Tiling{true, rows, columns, groups, kNone, 0, false, product.has_parts()};
  };
  const auto light = [&](int rows, int columns) {
    return Tiling{true, rows, columns, rows / 64, kNone, 0, true, product.has_parts()};
  };
  if (product.has_parts())
    return {heavy(128, 160, 2), heavy(128, 128, 2), heavy(128, 96, 2), light(64, 64),
            light(128, 32)};
  if (product.is_split()) return {heavy(128, 192, 2), heavy(128, 128, 2), light(64, 96)};
  std::vector<Tiling> widest = {heavy(128, 256, 2), heavy(256, 128, 2), heavy(128, 128, 1),
                                heavy(64, 256, 1),  light(64, 128),     light(128, 64)};
  if (WithBoxes(widest[0], schedule, multiprocessors).boxes > 0)
    widest.insert(widest.end(), {heavy(128, 192, 1), heavy(256, 192, 2)});
  return widest;
}

std::vector<Tiling> HopperTilings(const Schedule& schedule, int multiprocessors) {
  const auto& product = std::get<TileSchedule>(schedule.form);
  const auto cycles = [&](const Tiling& tiling) {
    return PredictCycles(schedule, tiling, multiprocessors);
  };
  const std::vector<Tiling> widest = WidestTilings(schedule, multiprocessors);
  // Rows of the result start on whole sectors.
  const int grain = static_cast<int>(std::max<int64_t>(
      {product.span, product.mix_span, product.is_split() || product.has_parts() ? 8 : 16}));
  std::vector<Tiling> tilings;
  for (Tiling tiling : widest) {
    std::vector<Tiling> widths;
    for (tiling.columns -= tiling.columns % grain; tiling.columns >= (tiling.is_light ? 16 : 32);
         tiling.columns -= grain) {
      widths.push_back(WithBoxes(Paired(tiling, product), schedule, multiprocessors));
    }
    if (widths.empty()) continue;
    tilings.push_back(std::ranges::min(widths, {}, cycles));
    if (cycles(widths.front()) < 1.15 * cycles(tilings.back())) tilings.push_back(widths.front());
  }
  std::ranges::stable_sort(tilings, {}, cycles);
  const auto [first, last] = std::ranges::unique(tilings, {}, &Tiling::ToString);
  tilings.erase(first, last);
  const double hopeless = 1.4 * cycles(tilings[0]);
  std::erase_if(tilings, [&](const Tiling& tiling) { return cycles(tiling) > hopeless; });
  for (Tiling& tiling : tilings) tiling = KeepingB(tiling, product, multiprocessors);
  return tilings;
}

}  // namespace

int Tiling::stages() const {
  if (!wgmma) return std::min(kPortableSharedBytes / StageBytes(*this), kPortableMostStages);
  const int room = (is_light ? kLightSharedBytes : kHopperSharedBytes) - HopperReservedBytes(*this);
  const int most = std::min(room / StageBytes(*this), kHopperMostStages);
  return kept_steps > 0 ? most - most % kept_steps : most;
}

int Tiling::shared_bytes() const {
  return stages() * StageBytes(*this) + (wgmma ? HopperReservedBytes(*this) : 0);
}

std::string Tiling::ToString() const {
  return absl::StrCat(wgmma ? "wgmma, " : "mma.sync, ", rows, " x ", columns, " tiles",
                      takes_turns() ? " in turns" : "", is_light ? ", light" : "",
                      pairing == kStacked ? ", stacked in pairs" : "",
                      pairing == kSideBySide ? ", side by side in pairs" : "", ", ", stages(),
                      " stages", boxes > 0 ? absl::StrCat(", ", boxes, " boxes") : "");
}

int64_t CountTiles(const TileSchedule& product, const Tiling& tiling) {
  return product.batch *
         RoundUp(CeilDiv(product.m, tiling.rows), tiling.pairing == kStacked ? 2 : 1) *
         RoundUp(CeilDiv(product.n, tiling.columns), tiling.pairing == kSideBySide ? 2 : 1);
}

int64_t CountSteps(const TileSchedule& product) {
  const TensorMap& a = product.operands[0];
  return CeilDiv(a.columns * ByteWidth(a.dtype), kStepBytes);
}

std::vector<Tiling> ChooseTilings(const Schedule& schedule, const PassOptions& options) {
  if (options.uses_wgmma()) {
    return HopperTilings(schedule, options.device.multiprocessors);
  }
  const auto& product = std::get<TileSchedule>(schedule.form);
  std::vector<Tiling> tilings = {{false, 128, 128, product.is_split() ? 2 : 1}, {false, 64, 64, 1}};
  if (product.mix_span > tilings[1].columns) tilings.pop_back();
  if (CountTiles(product, tilings[0]) < options.device.multiprocessors) {
    std::ranges::reverse(tilings);
  }
  return tilings;
}

}  // namespace opf
