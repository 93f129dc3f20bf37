#include "codegen/conv/tilings.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

constexpr int64_t kMostSums = 128;  // In one thread.
// Their table must fit constant memory.
constexpr int64_t kMostSlices = 4096;
constexpr size_t kMostTilings = 6;

int64_t LongestPhase(const PatchLayout& layout) {
  return std::ssize(std::ranges::max(layout.slices, {}, std::ranges::size));
}

// As many whole rows as the bricks hold.
int64_t WrappedRows(const ConvProblem& problem, const ConvTiling& tiling) {
  const PatchAxis& height = problem.layout.axes[1];
  const int64_t window = problem.epilogue.window[2];
  const int64_t room = tiling.bricks[3] * 64 - tiling.cells[3];
  if (room < 0 || (height.phases > 1 && tiling.single_phase_axes < 2)) return 0;
  const int64_t rows = std::min(room / tiling.patch[3] + 1, height.cells()) / window * window;
  // A brick that began beyond the patch would have no zeros behind it.
  const bool needs_all_bricks =
      (rows - 1) * tiling.patch[3] + tiling.cells[3] > (tiling.bricks[3] - 1) * 64;
  return rows > 1 && needs_all_bricks ? rows : 0;
}

bool PlaceTile(const ConvProblem& problem, ConvTiling& tiling) {
  const auto& [layout, epilogue] = std::tie(problem.layout, problem.epilogue);
  const PatchAxis& width = layout.axes[2];
  const bool wraps = tiling.brick == ConvTiling::Brick::kWrapped;
  std::ranges::transform(tiling.bricks, tiling.brick_cells(), tiling.cells.begin(),
                         std::multiplies<>());
  if (wraps) tiling.cells[3] = width.cells();
  tiling.SizeRows(layout, problem.loads_channels_last);
  if (wraps) tiling.cells[2] = WrappedRows(problem, tiling);
  if (tiling.cells[2] == 0) return false;

  tiling.outputs[0] = tiling.patch[0] = tiling.cells[0];
  tiling.tiles[0] = CeilDiv(layout.batch, tiling.cells[0]);
  for (int i = 1; i < 4; ++i) {
    const PatchAxis& axis = layout.axes[i - 1];
    const bool single = i <= tiling.single_phase_axes;
    tiling.outputs[i] = tiling.cells[i] * (single ? 1 : axis.phases);
    tiling.tiles[i] =
        CeilDiv(CeilDiv(epilogue.windows(i) * epilogue.window[i], axis.phases), tiling.cells[i]);
    if (i < 3) tiling.patch[i] = tiling.cells[i] + axis.halo;
    const bool closes = single && axis.phases > 1
                            ? epilogue.window[i] == 1
                            : tiling.tiles[i] == 1 || tiling.outputs[i] % epilogue.window[i] == 0;
    if (!closes) return false;
  }
  tiling.column_tiles = CeilDiv(layout.output_channels, tiling.columns);

  tiling.SizeBundles(layout);
  // The last wrapped brick also reads into these, for sums that nothing uses.
  tiling.zero_units = 7 * tiling.brick_pitch() + 8;
  return tiling.bricks[0] == 1 || !epilogue.has_totals();
}

// Each thread takes up to about 16 sums at once, of which some are neighbours in memory.
void SizeBoxes(const ConvProblem& problem, ConvTiling& tiling) {
  const ConvEpilogue& epilogue = problem.epilogue;
  const Box& window = epilogue.window;
  const auto repeat = [&](int axis, int64_t in_tile, int64_t wanted) {
    tiling.repeats[axis] = 1;
    const int64_t windows =
        (axis == 0 ? problem.layout.output_channels : epilogue.sizes[axis]) / window[axis];
    while (tiling.repeats[axis] * 2 <= wanted && windows % (tiling.repeats[axis] * 2) == 0 &&
           in_tile % (tiling.repeats[axis] * 2 * window[axis]) == 0) {
      tiling.repeats[axis] *= 2;
    }
  };
  const int64_t sums = Volume(tiling.outputs) * tiling.columns;
  const int64_t room = std::min<int64_t>(sums / tiling.threads(), 64) / Volume(window);
  if (epilogue.stores_channels_last) {
    repeat(0, tiling.columns, std::min(room, 16 / problem.loaded_bytes));
  } else {
    if (tiling.single_phase_axes < 3) repeat(3, tiling.outputs[3], std::min(room, 4 / window[3]));
    // In tf32 its stores are the bound, and those of a small box overlap with the next one's work.
    // The loads of a residual need a large one.
    const bool is_bound_by_stores = problem.loaded_bytes == 4 && !problem.layout.is_split &&
                                    problem.epilogue_bytes == 0 && Volume(window) == 1;
    const int64_t plain_sums = is_bound_by_stores ? 4 : 16;
    const int64_t wanted = std::min(room, epilogue.has_totals() ? 8 : plain_sums) /
                           tiling.repeats[3] / std::min<int64_t>(Volume(window), 4);
    // At most a warp shares a total, so every warp needs channels of its own.
    repeat(0, tiling.columns,
           epilogue.has_totals()
               ? std::min(wanted, tiling.columns / window[0] / (4 * tiling.groups))
               : wanted);
  }
  tiling.rows = tiling.columns / (window[0] * tiling.repeats[0]);
  tiling.items = tiling.outputs[0];
  for (int i = 1; i < 4; ++i) tiling.items *= tiling.outputs[i] / (window[i] * tiling.repeats[i]);
}

// As few turns as can be. Threads lie along the output's rows, or else along its channels.
void ShareBoxes(const ConvEpilogue& epilogue, ConvTiling& tiling) {
  const auto turns = [&](int64_t item_threads) {
    return CeilDiv(tiling.items, item_threads) *
           CeilDiv(tiling.rows, tiling.threads() / item_threads);
  };
  const int64_t most = epilogue.has_totals() ? 32 : tiling.threads() & -tiling.threads();
  tiling.item_threads = epilogue.stores_channels_last ? most / std::min<int64_t>(most, 32) : 16;
  for (int64_t count = tiling.item_threads; count <= most; count *= 2) {
    const bool prefers_many = !epilogue.has_totals() && !epilogue.stores_channels_last;
    if (turns(count) < turns(tiling.item_threads) + (prefers_many ? 1 : 0))
      tiling.item_threads = count;
  }
}

// The padding spreads the threads of a warp over the banks.
void LayOutSums(const ConvEpilogue& epilogue, ConvTiling& tiling) {
  auto& [image, channel, depth, height, width] = tiling.strides;
  width = epilogue.stores_channels_last ? RoundUp(tiling.columns, 16) + 8 : 1;
  height = tiling.outputs[3] * width + (epilogue.window[3] > 8 ? 4 : 0);
  depth = tiling.outputs[2] * height;
  if (tiling.brick == ConvTiling::Brick::kWrapped) {
    const int64_t cell = tiling.outputs[3] / tiling.cells[3] * width;
    height = tiling.patch[3] * cell;
    depth = tiling.bricks[3] * 64 * cell;
  }
  image = tiling.outputs[1] * depth;
  channel = epilogue.stores_channels_last ? 1 : RoundUp(tiling.outputs[0] * image, 16) + 4;
  tiling.staged_floats = RoundUp(std::max(image * tiling.outputs[0], channel * tiling.columns), 8);
}

int64_t CollectedBytes(const ConvProblem& problem, const ConvTiling& tiling) {
  if (tiling.collected.sink < 0) return 0;
  const ConvEpilogue::Sink& sink = problem.epilogue.sinks[tiling.collected.sink];
  return tiling.threads() / tiling.item_threads * sink.per_window[0] * tiling.repeats[0] *
         tiling.collected.runs * tiling.collected.pitch * ByteWidth(sink.stored.source->dtype());
}

// In the longest pass, where a round has `held` blocks.
int64_t CountSteps(const PatchLayout& layout, const ConvTiling& tiling, int64_t held) {
  Ints of_passes(tiling.passes);
  for (int64_t phase = 0; phase < std::ssize(layout.slices); ++phase)
    of_passes[phase / tiling.phases] +=
        CeilDiv(held * std::ssize(layout.slices[phase]), PatchLayout::kStepSlices);
  return std::ranges::max(of_passes) * (layout.blocks / held);
}

// Whether a thread has registers for a run, beside `kept` sums.
bool ShareGather(const ConvProblem& problem, int64_t kept, int64_t block_registers,
                 ConvTiling& tiling) {
  constexpr int64_t kOtherRegisters = 24;
  constexpr int64_t kMostLoadedRegisters = 96;
  const PatchLayout& layout = problem.layout;
  const int64_t load_bytes = problem.loads_channels_last ? 16 : problem.loaded_bytes * tiling.run;
  const int64_t per_bundle = tiling.run * std::ssize(layout.planes) * layout.lanes() *
                             problem.loaded_bytes / std::min<int64_t>(load_bytes, 4);
  const int64_t registers = std::min<int64_t>(block_registers / tiling.threads() / 8 * 8, 255);
  const int64_t room = std::min(registers - kept - kOtherRegisters, kMostLoadedRegisters);
  // Bundles share the arithmetic that finds a run.
  const int64_t bundles = tiling.round_blocks * layout.block_bundles;
  int64_t together =
      problem.loads_channels_last
          ? 1
          : std::clamp<int64_t>(std::min<int64_t>(room, 16) / per_bundle, 1, bundles);
  while (bundles % together != 0) --together;
  tiling.GatherInRuns(layout, together);
  const int64_t per_run = per_bundle * together;
  const int64_t per_thread = CeilDiv(tiling.gathered, tiling.threads());
  tiling.gather_calls = CeilDiv(per_thread, std::max<int64_t>(room / per_run, 1));
  tiling.runs_per_call = CeilDiv(per_thread, tiling.gather_calls);
  return room >= std::min<int64_t>(per_run, 16);
}

// Whether `held` blocks of channels fit `room` bytes of shared memory, beside enough stages.
bool FitRound(const ConvProblem& problem, int64_t held, int64_t room,
              const Architecture& architecture, ConvTiling& tiling) {
  const int64_t reserved = kConvBarrierBytes + problem.epilogue.staged_bytes;
  const PatchLayout& layout = problem.layout;
  const int64_t stage = tiling.columns * 128;
  tiling.round_blocks = held;
  tiling.steps = CountSteps(layout, tiling, held);
  tiling.part_units = held * layout.block_bundles * tiling.bundle_units;
  const int64_t patch = 16 * (tiling.part_units * (layout.is_split ? 2 : 1) + tiling.zero_units);
  const int64_t most_stages = (room - reserved - patch) / stage;
  const int64_t least_stages =
      std::min(tiling.steps, std::clamp<int64_t>((24 << 10) / stage, 3, 8));
  if (most_stages < least_stages || held * layout.block_slices() > kMostSlices) return false;
  tiling.stages =
      std::max<int64_t>(std::min({most_stages, tiling.steps, int64_t{tiling.wgmma ? 32 : 8}}), 2);
  const int64_t staged = 4 * tiling.staged_floats + CollectedBytes(problem, tiling);
  tiling.shared_bytes = RoundUp(std::max(staged, patch + tiling.stages * stage), 16) + reserved;
  const int64_t sums = Volume(tiling.bricks) / tiling.groups * tiling.phases * tiling.columns / 2;
  if (tiling.shared_bytes > room) return false;
  // compute-sanitizer takes wgmma's strided operand for this many contiguous bytes.
  constexpr int64_t kOperandBytes = 2048;
  if (tiling.wgmma) {
    tiling.shared_bytes = std::clamp(RoundUp(patch + tiling.stages * stage + kOperandBytes, 16),
                                     tiling.shared_bytes, room / 16 * 16);
  }
  return ShareGather(problem, held == layout.blocks ? 0 : sums,
                     architecture.registers / tiling.resident_blocks, tiling);
}

// As many blocks as registers allow, or else as shared memory does.
bool FitMemory(const ConvProblem& problem, const DeviceDescription& device, ConvTiling& tiling) {
  constexpr int64_t kOtherRegisters = 40;
  constexpr int64_t kMostResidentBlocks = 8;
  const int64_t blocks = problem.layout.blocks;
  const int64_t sums = Volume(tiling.bricks) / tiling.groups *
                       (tiling.phases + (tiling.promotes ? 1 : 0)) * tiling.columns / 2;
  const int64_t registers =
      RoundUp(std::max(sums, std::min<int64_t>(problem.epilogue.held, 160)) + kOtherRegisters, 8);
  const int64_t all_shared = device.architecture().shared_bytes;
  tiling.resident_blocks = std::min(
      device.architecture().registers / std::max<int64_t>(registers, 64) / tiling.threads(),
      kMostResidentBlocks);
  for (; tiling.resident_blocks > 0; --tiling.resident_blocks) {
    const int64_t room =
        all_shared / tiling.resident_blocks - device.architecture().system_shared_bytes;
    for (int64_t held = blocks; held > 0 && 4 * tiling.staged_floats < room; --held) {
      if (blocks % held == 0 && FitRound(problem, held, room, device.architecture(), tiling))
        return true;
    }
  }
  return false;
}

class TilingSearch {
 public:
  TilingSearch(const ConvProblem& problem, const PassOptions& options)
      : problem_(problem), device_(options.device) {
    const PatchLayout& layout = problem.layout;
    ConvTiling tiling;
    tiling.wgmma = options.uses_wgmma();
    // In a single block, the small terms are added before the sums are large.
    const int64_t chained =
        layout.blocks == 1 ? LongestPhase(layout) / 3 : LongestPhase(layout) * layout.blocks;
    tiling.promotes = layout.is_split && chained > kMostChainedMatMuls;
    const int64_t instruction = tiling.wgmma ? 8 : 16;
    for (const int64_t most : {256, 128, 64, 32, 16, 8}) {
      const int64_t parts = CeilDiv(layout.output_channels, most);
      const int64_t columns = std::min(RoundUp(CeilDiv(layout.output_channels, parts),
                                               std::lcm(instruction, problem.epilogue.window[0])),
                                       RoundUp(layout.output_channels, instruction));
      if (std::exchange(tiling.columns, columns) != columns && columns <= 256) TryPhases(tiling);
    }
  }

  std::vector<ConvTiling> Best() const { return FastestFirst(best_, kMostTilings); }

 private:
  void TryPhases(ConvTiling tiling) {
    tiling.phases = std::ssize(problem_.layout.slices);
    TryGroups(tiling);
    for (const PatchAxis& axis : problem_.layout.axes) {
      // Neighbours along the width stay together, unless they do not fit.
      if (++tiling.single_phase_axes == 3 && axis.phases <= 4 &&
          !problem_.epilogue.stores_channels_last)
        return;
      tiling.phases /= axis.phases;
      tiling.passes *= axis.phases;
      if (axis.phases > 1) TryGroups(tiling);
    }
  }

  void TryGroups(ConvTiling tiling) {
    const int64_t per_phase = tiling.columns / 2;
    const int64_t most =
        std::min(kMostSums / (tiling.phases * per_phase),
                 kMostSums * 3 / 2 / ((tiling.phases + (tiling.promotes ? 1 : 0)) * per_phase));
    for (const int64_t groups : {1, 2}) {
      tiling.groups = groups;
      using enum ConvTiling::Brick;
      for (const auto brick : {kSquare, kRow, kWrapped}) {
        tiling.brick = brick;
        TryBricks(tiling, 3, std::min<int64_t>(most, 16) * groups);
      }
    }
  }

  // Tries each count along `axis` and those before it, with at most `most` bricks in all.
  void TryBricks(ConvTiling& tiling, int axis, int64_t most) {
    if (axis < 0) return Consider(tiling);
    const bool wraps = tiling.brick == ConvTiling::Brick::kWrapped;
    if (wraps && axis >= 2) {
      for (tiling.bricks[axis] = 1; tiling.bricks[axis] <= (axis == 3 ? most : 1);
           ++tiling.bricks[axis])
        TryBricks(tiling, axis - 1, most / tiling.bricks[axis]);
      return;
    }
    const int64_t needed =
        CeilDiv(axis == 0 ? problem_.layout.batch : problem_.layout.axes[axis - 1].cells(),
                tiling.brick_cells()[axis]);
    const int64_t window = axis == 0 ? 1 : problem_.epilogue.window[axis];
    for (int64_t count = 1; count <= std::min(most, RoundUp(needed, 2)); ++count) {
      // One fewer would do with as many tiles.
      const bool is_wasteful =
          count % 2 != 0 && count % window != 0 &&
          CeilDiv(needed, count) == CeilDiv(needed, std::max<int64_t>(count - 1, 1));
      if (count > 1 && is_wasteful) continue;
      tiling.bricks[axis] = count;
      TryBricks(tiling, axis - 1, most / count);
    }
  }

  void Consider(ConvTiling tiling) {
    const auto* shared = std::ranges::find_if(
        tiling.bricks, [&](int64_t count) { return count % tiling.groups == 0; });
    if (shared == tiling.bricks.end() || !PlaceTile(problem_, tiling)) return;
    tiling.shared_axis = static_cast<int>(shared - tiling.bricks.begin());
    SizeBoxes(problem_, tiling);
    ShareBoxes(problem_.epilogue, tiling);
    LayOutSums(problem_.epilogue, tiling);
    Rate(tiling);
    if (problem_.epilogue.stores_with_gaps || PartialSectors(problem_, tiling) == 0) return;
    tiling.collected = RunsOf(problem_, tiling);
    Rate(tiling);
  }

  void Rate(ConvTiling tiling) {
    if (!FitMemory(problem_, device_, tiling)) return;
    tiling.time_us = PredictUs(problem_, tiling, device_);
    const auto [known, is_new] = best_.try_emplace(
        {tiling.columns, tiling.groups, tiling.resident_blocks, tiling.passes,
         tiling.collected.sink, tiling.brick == ConvTiling::Brick::kWrapped ? 1 : 0},
        tiling);
    if (tiling.time_us < known->second.time_us) known->second = tiling;
  }

  const ConvProblem& problem_;
  const DeviceDescription& device_;
  // The model is rough, so the tuner gets the best of each kind.
  std::map<std::array<int64_t, 6>, ConvTiling> best_;
};

}  // namespace

std::string ConvTiling::ToString() const {
  return absl::StrCat(
      wgmma ? "wgmma, " : "mma.sync, ", cells[0], " x ", cells[1], " x ", cells[2], " x ", cells[3],
      " cells", phases > 1 ? absl::StrCat(" of ", phases, " phases") : "", " by ", columns,
      " channels, ", resident_blocks, " x ", threads(), " threads",
      brick == Brick::kWrapped ? ", wrapped" : "", collected.sink >= 0 ? ", collected" : "");
}

std::vector<ConvTiling> ChooseConvTilings(const ConvProblem& problem, const PassOptions& options) {
  return TilingSearch(problem, options).Best();
}

}  // namespace opf
