// What a convolution's tile costs, in cycles of one SM.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "codegen/conv/tilings.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

// How much there is of each thing in one tile.
struct TileWork {
  TileWork(const ConvProblem& problem, const ConvTiling& tiling) {
    const auto& [layout, epilogue] = std::tie(problem.layout, problem.epilogue);
    const double columns = Real(tiling.columns);
    rounds = Real(layout.blocks / tiling.round_blocks);
    slices = Real(layout.blocks * layout.block_slices()) / Real(tiling.passes);
    mmas = slices * Real(Volume(tiling.bricks));
    operand_lines = mmas * (64 + columns * (tiling.wgmma ? 1 : 4)) / 4;
    tensor_cycles = std::max(mmas * columns / 2, operand_lines);
    // Each round ends in the middle of a stage.
    weights_bytes = (slices + 1.5 * rounds) * columns * 32;

    const double units = Real(layout.blocks * layout.block_bundles * tiling.bundle_units);
    gather_instructions =
        units * ((layout.is_split ? 30 : 10) +
                 30 / Real(tiling.run * tiling.run_bundles * std::ssize(layout.planes)));
    // Short rows waste part of the sectors at their ends.
    const double waste = problem.loads_channels_last || tiling.tiles[3] == 1
                             ? 0
                             : kSectorBytes / Real(tiling.patch[3] * problem.loaded_bytes);
    loaded_bytes = (1 + waste) *
                   Real(Volume(tiling.patch) * layout.input_channels * problem.loaded_bytes *
                        layout.axes[0].residues * layout.axes[1].residues * layout.axes[2].stride);

    sums = Real(Volume(tiling.outputs)) * columns;
    boxes = sums / Real(Volume(epilogue.window) * Volume(tiling.repeats));
    arithmetic = sums * Real(epilogue.instructions) / Real(Volume(epilogue.window));
    const int64_t channels = tiling.rows * tiling.repeats[0];
    const auto is_total = [](const ConvEpilogue::Sink& sink) { return sink.total != nullptr; };
    totals = Real(std::ranges::count_if(epilogue.sinks, is_total) * channels * tiling.item_threads);
    if (tiling.collected.sink >= 0)
      runs = Real(tiling.collected.runs * channels *
                  epilogue.sinks[tiling.collected.sink].per_window[0]);
    stored_bytes = sums * Real(problem.stored_bytes) / Real(epilogue.sums->type.elements());
    partial_sectors = PartialSectors(problem, tiling);
  }

  double rounds, slices, mmas, operand_lines, tensor_cycles, weights_bytes;
  double gather_instructions, loaded_bytes;
  double sums, boxes, arithmetic, totals, runs = 0, stored_bytes, partial_sectors;
};

}  // namespace

Collected RunsOf(const ConvProblem& problem, const ConvTiling& tiling) {
  const ConvEpilogue& epilogue = problem.epilogue;
  Collected runs{.sink = epilogue.LargestPlanarSink()};
  if (runs.sink < 0 || (tiling.single_phase_axes == 3 && problem.layout.axes[2].phases > 1))
    return {};
  const ConvEpilogue::Sink& sink = epilogue.sinks[runs.sink];
  const Box sizes = epilogue.SizesOf(sink);
  runs.extents[0] = tiling.outputs[0];
  for (int i = 1; i < 4; ++i)
    runs.extents[i] =
        std::min(tiling.outputs[i] / epilogue.window[i] * sink.per_window[i], sizes[i]);
  runs.joins_rows =
      tiling.tiles[3] == 1 && (tiling.single_phase_axes < 2 || problem.layout.axes[1].phases == 1);
  runs.runs = runs.extents[0] * runs.extents[1] * (runs.joins_rows ? 1 : runs.extents[2]);
  const int64_t sector = kSectorBytes / ByteWidth(sink.stored.source->dtype());
  runs.pitch = RoundUp(Volume(runs.extents) / runs.runs, sector) + sector;
  return runs;
}

double PartialSectors(const ConvProblem& problem, const ConvTiling& tiling) {
  const Collected runs = RunsOf(problem, tiling);
  if (runs.sink < 0) return 0;
  const ConvEpilogue::Sink& sink = problem.epilogue.sinks[runs.sink];
  const int64_t width = ByteWidth(sink.stored.source->dtype());
  const int64_t channels = tiling.columns / problem.epilogue.window[0] * sink.per_window[0];
  const int64_t own = sink.per_window[3] * tiling.repeats[3];
  const int64_t aligned =
      std::gcd(std::gcd(problem.epilogue.SizesOf(sink)[3], runs.extents[3]) * width, kSectorBytes);
  // Without collecting, each instruction of a warp stores a run of its own.
  const int64_t pieces =
      tiling.collected.sink >= 0
          ? runs.runs
          : Volume(runs.extents) / runs.extents[3] *
                CeilDiv(runs.extents[3], std::min<int64_t>(tiling.item_threads, 32) * own);
  const int64_t halves =
      tiling.collected.sink < 0 && own * width > 16 ? Volume(runs.extents) * width / 16 : 0;
  return static_cast<double>(channels * halves) +
         static_cast<double>(channels * pieces * 2 * (kSectorBytes - aligned)) / kSectorBytes;
}

double PredictUs(const ConvProblem& problem, const ConvTiling& tiling,
                 const DeviceDescription& device) {
  const TileWork work(problem, tiling);
  const double threads = Real(tiling.threads());
  const auto& [per_path, per_issue, per_l2, per_latency, tensor_share] = device.rates().conv;
  const double data_path =
      per_path.operand_line * work.operand_lines + per_path.accumulator * work.sums +
      per_path.box * work.boxes + per_path.loaded_byte * work.loaded_bytes +
      (work.runs > 0 ? per_path.collected_byte : per_path.stored_byte) * work.stored_bytes +
      per_path.run * work.runs + per_path.partial_sector * work.partial_sectors;
  const double gather = per_issue.gather_instruction * work.gather_instructions;
  const double finish = per_issue.accumulator * work.sums + per_issue.box * work.boxes +
                        per_issue.arithmetic * work.arithmetic + per_issue.run * work.runs +
                        per_issue.partial_result * work.totals;
  const double issue = gather + finish + per_issue.thread * threads + per_issue.mma * work.mmas;
  const double l2 = per_l2.loaded_byte * (work.weights_bytes + work.loaded_bytes) +
                    per_l2.stored_byte * work.stored_bytes +
                    per_l2.partial_sector * work.partial_sectors;
  const double finishing_threads =
      std::min(threads, Real(tiling.rows * std::min(tiling.items, tiling.item_threads)));
  const double latency =
      per_latency.start + per_latency.gather_call * work.rounds * Real(tiling.gather_calls) +
      per_latency.slice * work.slices + per_latency.tensor_cycle * work.tensor_cycles +
      per_latency.byte * (work.loaded_bytes + work.stored_bytes) +
      per_latency.issue_cycle_per_thread * (gather / threads + finish / finishing_threads);

  const double waves = Real(CeilDiv(tiling.blocks(problem.layout), device.multiprocessors));
  return device.CyclesToUs(waves *
                           SoftMaximum({tensor_share * work.tensor_cycles, data_path, issue, l2,
                                        latency / std::min(waves, Real(tiling.resident_blocks))}));
}

double SoftMaximum(std::initializer_list<double> bounds) {
  double powers = 0;
  for (const double bound : bounds) powers += bound * bound * bound * bound;
  return std::sqrt(std::sqrt(powers));
}

}  // namespace opf
