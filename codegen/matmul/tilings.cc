#include "codegen/matmul/tilings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/patch_tilings.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

using enum GemmTiling::Pairing;

constexpr int kPieceBytes = 2304;
constexpr int kGroupBarrierBytes = 64;
constexpr int kHopperMostStages = 16;
constexpr int kPatchMostStages = 36;
constexpr int kPortableMostStages = 4;

// For the accumulators on their way out of the warps, for patches, and for barriers.
int HopperReservedBytes(const GemmTiling& tiling) {
  return 4 * tiling.consumers() * (tiling.boxes > 0 ? tiling.boxes * kBoxBytes : kPieceBytes) +
         (tiling.patch ? tiling.patch->stages * tiling.patch->bytes + kBarrierBytes : 0) +
         tiling.inner_steps * tiling.rows * static_cast<int>(kStepBytes) + tiling.received_bytes() +
         4 * tiling.consumers() * tiling.chain_boxes * (kBoxBytes + 8) + kBarrierBytes +
         std::max(tiling.consumers() - 2, 0) * kGroupBarrierBytes;
}

// Two for each warp, or four where that costs no stage which is needed. A residual needs one for
// each box of the tile.
GemmTiling WithBoxes(GemmTiling tiling, const GemmProblem& problem, int multiprocessors) {
  constexpr int kLeastStages = 3;
  constexpr int kEnoughStages = 5;
  const int64_t row_bytes = tiling.columns / problem.accumulators_per_result * problem.result_width;
  const int per_thread = tiling.rows * tiling.columns / (128 * tiling.groups);
  // Bytes would leave in pieces at the cost of a word each.
  const int most_instructions = (problem.result_width == 1 ? 4 : 2) * kMaxUnrolledInstructions;
  const bool is_long = per_thread * problem.instructions > most_instructions;
  tiling.has_pieces =
      row_bytes == 0 || row_bytes % kTileAlignment != 0 || (is_long && !tiling.is_light);
  if (tiling.has_pieces || is_long || row_bytes < kStepBytes || !problem.has_sector_rows ||
      tiling.patch || tiling.slices > 1)
    return tiling;
  if (tiling.is_light && tiling.columns <= 64 && CountTiles(problem, tiling) <= multiprocessors)
    return tiling;
  GemmTiling roomy = tiling;
  tiling.boxes = 2;
  roomy.boxes = 4;
  if (problem.has_residual) {
    GemmTiling staged = tiling;
    staged.stages_residual = true;
    staged.boxes =
        static_cast<int>(tiling.rows / tiling.groups / 64 * CeilDiv(row_bytes, kStepBytes));
    if (staged.stages() >= kLeastStages) return staged;
  }
  return roomy.stages() >= std::min(tiling.stages(), kEnoughStages) ? roomy : tiling;
}

// Tiles come in pairs unless that leaves one of a pair idle. A long column of them may end so, if
// that takes no further wave.
GemmTiling Paired(GemmTiling tiling, const GemmProblem& problem, int multiprocessors) {
  constexpr int64_t kLongColumn = 32;
  if (tiling.is_light) return tiling;
  if (CeilDiv(problem.n, tiling.columns) % 2 == 0 &&
      problem.AllowsWidth(int64_t{2} * tiling.columns))
    tiling.pairing = kSideBySide;
  if (CeilDiv(problem.m, tiling.rows) % 2 == 0 &&
      (tiling.pairing == kNone || tiling.columns >= tiling.rows)) {
    tiling.pairing = kStacked;
  }
  if (tiling.pairing != kNone || problem.m < kLongColumn * tiling.rows) return tiling;
  const auto waves = [&] { return CeilDiv(CountTiles(problem, tiling), multiprocessors); };
  const int64_t alone = waves();
  tiling.pairing = kStacked;
  if (waves() > alone) tiling.pairing = kNone;
  return tiling;
}

bool HasNarrowB(const GemmProblem& problem, const GemmTiling& tiling) {
  return problem.n <= 2 * int64_t{tiling.columns};
}

// Where a block's tiles can all have the same columns, it loads their B only once. That may cost
// store buffers and some multiprocessors.
std::optional<GemmTiling> KeepingB(GemmTiling tiling, const GemmProblem& problem,
                                   const DeviceDescription& device) {
  const int least_waves =
      HasNarrowB(problem, tiling) && !tiling.is_light && tiling.turns() <= 2 ? 2 : 3;
  if (tiling.inner_steps > 0 || !problem.has_one_b ||
      CeilDiv(CountTiles(problem, tiling), device.multiprocessors) < least_waves)
    return std::nullopt;
  const int least_stages = std::min(tiling.stages(), 4);
  tiling.kept_steps = static_cast<int>(problem.steps());
  while (tiling.stages() < least_stages && tiling.boxes > 1 && !tiling.stages_residual)
    tiling.boxes /= 2;
  if (const int64_t across = CeilDiv(problem.n, tiling.columns); !tiling.is_light && across > 1)
    tiling.pairing =
        across % 2 == 0 && problem.AllowsWidth(int64_t{2} * tiling.columns) ? kSideBySide : kNone;
  if (tiling.stages() < least_stages || CountResidentBlocks(problem, tiling, 1, device) == 0)
    return std::nullopt;
  return tiling;
}

// A thread holds up to 192 accumulators, 96 twice over, or 80 twice beside the parts of A. Beside
// 192, only a short epilogue has room. With three groups it holds 96, as the assembler fits each
// wgmma into the 128 registers that a thread starts with.
std::vector<GemmTiling> WidestTilings(const GemmProblem& problem, const DeviceDescription& device) {
  const Architecture& architecture = device.architecture();
  const bool has_low_b = problem.form == GemmForm::kSplitTf32;
  const auto heavy = [&](int rows, int columns, int groups) {
    return GemmTiling{true,  rows,     columns, groups, architecture.block_shared_bytes,
                      false, has_low_b};
  };
  const auto light = [&](int rows, int columns) {
    return GemmTiling{true, rows,     columns, rows / 64, architecture.paired_shared_bytes,
                      true, has_low_b};
  };
  if (has_low_b)
    return {heavy(128, 160, 2), heavy(128, 128, 2), heavy(128, 96, 2), light(64, 64),
            light(128, 32)};
  if (problem.inner_depth > 0) return {heavy(128, 256, 2), heavy(192, 192, 3), light(64, 128)};
  if (problem.promotes()) return {heavy(128, 192, 2), heavy(128, 128, 2), light(64, 96)};
  // A thread has room for the parts of one block of rows.
  if (problem.prologue_instructions > 0)
    return {heavy(128, 256, 2), heavy(128, 128, 2), heavy(192, 128, 3), light(64, 128),
            light(128, 48)};
  std::vector<GemmTiling> widest = {heavy(128, 256, 2), heavy(256, 128, 2), heavy(192, 192, 3),
                                    heavy(128, 128, 1), heavy(64, 256, 1),  light(64, 128),
                                    light(128, 64)};
  if (problem.result_width == 1 || WithBoxes(widest[0], problem, device.multiprocessors).boxes == 0)
    return widest;
  widest.emplace_back(heavy(64, 192, 1)).most_turns = 3;
  widest.insert(widest.end(), {heavy(128, 192, 1), heavy(256, 192, 2), heavy(192, 128, 1)});
  return widest;
}

int ChainBoxes(const GemmProblem& problem, const GemmTiling& tiling) {
  if (problem.chain_trips == 0) return 0;
  return tiling.is_light ? 3 : 4;
}

// The widest comes first.
std::vector<GemmTiling> WidthsOf(GemmTiling tiling, const GemmProblem& problem,
                                 const DeviceDescription& device) {
  const auto cycles = [&](const GemmTiling& any) { return PredictCycles(problem, any, device); };
  // Rows of the result start on whole sectors.
  const auto grain =
      static_cast<int>(std::max<int64_t>(problem.column_grain, problem.is_split() ? 8 : 16));
  tiling.inner_steps = static_cast<int>(problem.inner_steps());
  tiling.chain_boxes = ChainBoxes(problem, tiling);
  tiling.columns =
      static_cast<int>(std::min<int64_t>(tiling.columns, RoundUp(problem.n, std::max(grain, 64))));
  std::vector<GemmTiling> widths;
  for (tiling.columns -= tiling.columns % grain; tiling.columns >= (tiling.is_light ? 16 : 32);
       tiling.columns -= grain) {
    const GemmTiling own =
        WithBoxes(Paired(tiling, problem, device.multiprocessors), problem, device.multiprocessors);
    if (own.stages() < 2 || !problem.AllowsWidth(own.columns) ||
        (own.has_pieces && problem.left_moments > 0) || !FitsSlices(problem, own, device))
      continue;
    // All blocks would otherwise ask the same few slices of L2 for a narrow B, again and again.
    const double favour = HasNarrowB(problem, own) ? 1.1 : 1;
    const std::optional<GemmTiling> kept = KeepingB(own, problem, device);
    if (kept && cycles(*kept) < favour * cycles(own)) {
      widths.push_back(*kept);
    } else if (own.turns() <= 2) {  // Three have tiles too small to load B for each.
      widths.push_back(own);
    }
  }
  return widths;
}

// Among the widths of one kind of tile.
std::vector<GemmTiling> WorthTrying(std::vector<GemmTiling> widths, const GemmProblem& problem,
                                    const DeviceDescription& device) {
  if (widths.empty()) return {};
  const auto cycles = [&](const GemmTiling& any) { return PredictCycles(problem, any, device); };
  const GemmTiling widest = widths.front();
  std::ranges::stable_sort(widths, {}, cycles);
  const GemmTiling& best = widths.front();
  const bool is_one_wave = CountTiles(problem, best) <= device.multiprocessors;
  // How such blocks share the GPU with their neighbours is beyond the model.
  const size_t count = std::min<size_t>(widths.size(), is_one_wave && best.is_light ? 3 : 1);
  const bool tries_widest = best.slices == 1 && cycles(widest) < 1.15 * cycles(best);
  widths.resize(count);
  if (tries_widest) widths.push_back(widest);
  return widths;
}

std::vector<GemmTiling> HopperTilings(const GemmProblem& problem, const PassOptions& options) {
  const DeviceDescription& device = options.device;
  const auto cycles = [&](const GemmTiling& tiling) {
    return PredictCycles(problem, tiling, device);
  };
  std::vector<GemmTiling> tilings;
  std::vector<GemmTiling> kinds = WidestTilings(problem, device);
  const GemmTiling small = *std::ranges::find_if(kinds, &GemmTiling::is_light);
  for (const int slices : {2, 4}) {
    if (problem.moments == 0) kinds.emplace_back(small).slices = slices;
  }
  if (problem.patches && problem.patches->is_required) kinds.clear();
  for (const GemmTiling& kind : kinds) {
    std::ranges::copy(WorthTrying(WidthsOf(kind, problem, device), problem, device),
                      std::back_inserter(tilings));
  }
  for (const GemmTiling& tiling : PatchTilings(problem, options))
    tilings.push_back(WithBoxes(tiling, problem, device.multiprocessors));
  if (tilings.empty()) return {};
  std::ranges::stable_sort(tilings, {}, cycles);
  for (auto own = tilings.begin(); own != tilings.end(); ++own)
    tilings.erase(std::remove(own + 1, tilings.end(), *own), tilings.end());
  const double hopeless = 1.4 * cycles(tilings[0]);
  std::erase_if(tilings, [&](const GemmTiling& tiling) { return cycles(tiling) > hopeless; });
  return tilings;
}

}  // namespace

int GemmTiling::stage_bytes() const {
  return ((patch || inner_steps > 0 ? 64 * inner_steps : rows) + columns * (has_low_b ? 2 : 1)) *
         static_cast<int>(kStepBytes);
}

int GemmTiling::stages() const {
  if (!wgmma) return std::min(room / stage_bytes(), kPortableMostStages);
  const int most = std::min((room - HopperReservedBytes(*this)) / stage_bytes(),
                            patch ? kPatchMostStages : kHopperMostStages);
  if (patch && kept_steps > 0) return std::min(most, kept_steps);
  return kept_steps > 0 ? most - most % kept_steps : most;
}

int GemmTiling::shared_bytes() const {
  return stages() * stage_bytes() + (wgmma ? HopperReservedBytes(*this) : 0);
}

std::string GemmTiling::ToString() const {
  return absl::StrCat(
      wgmma ? "wgmma, " : "mma.sync, ", rows, " x ", columns, " tiles",
      patch ? absl::StrCat(" from patches of ", patch->height, " x ", patch->width) : "",
      inner_steps > 0 ? ", two matmuls" : "",
      slices > 1 ? absl::StrCat(", split-K in clusters of ", slices) : "",
      is_ping_pong() ? ", ping-pong" : "", turns() > 2 ? " of 3" : "",
      kept_steps > 0 ? ", B kept" : "", is_light ? ", 2 blocks per SM" : "",
      pairing == kStacked ? ", multicast of B" : "",
      pairing == kSideBySide ? ", multicast of A" : "", ", ", stages(), " stages",
      boxes > 0 ? absl::StrCat(", ", boxes, " TMA store buffers") : "");
}

int64_t CountSteps(const GemmProblem& problem, const GemmTiling& tiling) {
  return tiling.patch ? problem.patches->patches * problem.patches->taps : problem.steps();
}

int64_t CountSliceSteps(const GemmProblem& problem, const GemmTiling& tiling) {
  return RoundUp(CeilDiv(CountSteps(problem, tiling), tiling.slices),
                 tiling.patch ? problem.patches->taps : 1);
}

bool FitsSlices(const GemmProblem& problem, const GemmTiling& tiling,
                const DeviceDescription& device) {
  return tiling.slices == 1 ||
         (problem.batch == 1 && CountTiles(problem, tiling) <= device.multiprocessors &&
          (tiling.slices - 1) * CountSliceSteps(problem, tiling) < CountSteps(problem, tiling));
}

int64_t CountTiles(const GemmProblem& problem, const GemmTiling& tiling) {
  if (tiling.patch) {
    return tiling.slices * problem.patches->planes *
           CeilDiv(problem.patches->height, tiling.patch->cells_down) *
           CeilDiv(problem.patches->width, tiling.patch->cells_across) *
           CeilDiv(problem.n, tiling.columns);
  }
  return tiling.slices * problem.batch *
         RoundUp(CeilDiv(problem.m, tiling.rows), tiling.pairing == kStacked ? 2 : 1) *
         RoundUp(CeilDiv(problem.n, tiling.columns), tiling.pairing == kSideBySide ? 2 : 1);
}

int64_t CountResidentBlocks(const GemmProblem& problem, const GemmTiling& tiling, int each,
                            const DeviceDescription& device) {
  const int64_t across =
      CeilDiv(problem.n, int64_t{tiling.columns} * (tiling.pairing == kSideBySide ? 2 : 1));
  const int64_t together = tiling.cluster() * (tiling.kept_steps > 0 ? across : 1);
  return int64_t{device.multiprocessors} * each / together * together;
}

std::vector<GemmTiling> ChooseGemmTilings(const GemmProblem& problem, const PassOptions& options) {
  if (options.uses_wgmma()) return HopperTilings(problem, options);
  const int room = options.device.architecture().portable_shared_bytes;
  std::vector<GemmTiling> tilings = {{false, 128, 128, problem.is_split() ? 2 : 1, room},
                                     {false, 64, 64, 1, room}};
  if (problem.column_grain > tilings[1].columns) tilings.pop_back();
  if (CountTiles(problem, tilings[0]) < options.device.multiprocessors)
    std::ranges::reverse(tilings);
  return tilings;
}

}  // namespace opf
