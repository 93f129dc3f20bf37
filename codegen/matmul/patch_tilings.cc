#include "codegen/matmul/patch_tilings.h"

#include <algorithm>

#include "codegen/matmul/cost.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

constexpr int64_t kLongestBox = 256;

// As many lines of `across` outputs as the tile's rows hold.
GemmTiling::Patch PatchOf(const PatchProblem& problem, int64_t rows, int64_t across, bool is_even) {
  constexpr int64_t kSwizzledRows = 8;
  const int64_t width = across + problem.halo_width;
  int64_t down = problem.height == 1 ? 1 : (rows - across) / width + 1;
  if (is_even) down = EvenPart(problem.height, down);
  // The last tap reads as many places as the first.
  const int64_t places = rows + problem.halo_height * width + problem.halo_width;
  return {.cells_down = static_cast<int>(down),
          .cells_across = static_cast<int>(across),
          .height = static_cast<int>(down + problem.halo_height),
          .width = static_cast<int>(width),
          .bytes = static_cast<int>(RoundUp(places, kSwizzledRows) * kStepBytes),
          .stages = 2};
}

// The one that takes the fewest tiles, and then the least memory. Plans of many sizes share theirs.
GemmTiling::Patch ChoosePatch(const PatchProblem& problem, int64_t rows, bool takes_sizes) {
  constexpr int64_t kWidestPlanar = 64;
  const int64_t longest = std::min(rows, kLongestBox - problem.halo_width);
  if (takes_sizes) {
    const int64_t width = rows < 256 || problem.width <= 16 - problem.halo_width ? 16 : 32;
    return PatchOf(problem, rows, problem.height == 1 ? longest : width - problem.halo_width,
                   false);
  }
  const int64_t widest = problem.height == 1 ? longest : std::min(longest, kWidestPlanar);
  const auto rank = [&](const GemmTiling::Patch& patch) {
    return std::pair(
        CeilDiv(problem.height, patch.cells_down) * CeilDiv(problem.width, patch.cells_across),
        patch.height * patch.width);
  };
  GemmTiling::Patch best = PatchOf(problem, rows, std::min(widest, problem.width), true);
  for (int64_t across = best.cells_across - 1; across >= 4; --across)
    best = std::ranges::min(best, PatchOf(problem, rows, across, true), {}, rank);
  return best;
}

// The weights stay if all fit. What they leave of shared memory goes to more patches.
std::optional<GemmTiling> WithStages(GemmTiling tiling, const GemmProblem& problem,
                                     const DeviceDescription& device) {
  constexpr int kLeastStages = 3;
  constexpr int kEnoughStages = 9;
  constexpr int kMostPatchStages = 4;
  const auto steps = static_cast<int>(CountSliceSteps(problem, tiling));
  if (tiling.stages() < std::min(steps, kLeastStages) || !FitsSlices(problem, tiling, device))
    return std::nullopt;
  // A block's tiles are as many apart as there are multiprocessors, or twice that.
  const bool has_one_b = device.multiprocessors % CeilDiv(problem.n, tiling.columns) == 0 ||
                         CountTiles(problem, tiling) <= device.multiprocessors;
  if (has_one_b && tiling.stages() >= steps) tiling.kept_steps = steps;
  for (GemmTiling more = tiling; ++more.patch->stages <= kMostPatchStages; tiling = more) {
    if (more.stages() < (tiling.kept_steps > 0 ? steps : kEnoughStages)) break;
  }
  return tiling;
}

}  // namespace

std::vector<GemmTiling> PatchTilings(const GemmProblem& problem, const PassOptions& options) {
  struct Kind {
    int rows, most_columns, groups;
    bool is_light;
    int slices = 1;
  };
  if (!problem.patches) return {};
  const Architecture& architecture = options.device.architecture();
  const int64_t grain = std::max<int64_t>(problem.column_grain, 16);
  std::vector<GemmTiling> tilings;
  for (const auto [rows, most_columns, groups, is_light, slices] : {Kind{256, 64, 1, false},
                                                                    {128, 128, 1, false},
                                                                    {256, 128, 2, false},
                                                                    {128, 256, 2, false},
                                                                    {192, 192, 3, false},
                                                                    {128, 64, 2, true},
                                                                    {64, 128, 1, true},
                                                                    {64, 128, 1, true, 2},
                                                                    {64, 128, 1, true, 4}}) {
    GemmTiling tiling{
        .wgmma = true,
        .rows = rows,
        .groups = groups,
        .room = is_light ? architecture.paired_shared_bytes : architecture.block_shared_bytes,
        .is_light = is_light,
        .has_pieces = problem.result_width == 0,
        .patch = ChoosePatch(*problem.patches, rows, options.takes_sizes),
        .slices = slices};
    std::vector<GemmTiling> widths;
    for (int64_t most = most_columns; most >= grain; most /= 2) {
      tiling.columns = static_cast<int>(EvenPart(problem.n, most, grain));
      if (problem.part_columns > 0) {
        tiling.columns = static_cast<int>(most / grain * grain);
        while (!problem.AllowsWidth(tiling.columns)) tiling.columns -= static_cast<int>(grain);
      }
      if (const std::optional<GemmTiling> staged = WithStages(tiling, problem, options.device))
        widths.push_back(*staged);
    }
    if (widths.empty()) continue;
    tilings.push_back(std::ranges::min(widths, {}, [&](const GemmTiling& any) {
      return PredictCycles(problem, any, options.device);
    }));
  }
  return tilings;
}

}  // namespace opf
