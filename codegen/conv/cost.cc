// What a convolution's tile costs. The constants are cycles of one multiprocessor, fitted to the
// times of several hundred tilings on an H100.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "codegen/conv/tilings.h"

namespace opf {
namespace {

double Real(int64_t number) { return static_cast<double>(number); }

// How much there is of each thing in one tile.
struct TileWork {
  TileWork(const ConvProblem& problem, const ConvTiling& tiling) {
    const auto& [layout, epilogue] = std::tie(problem.layout, problem.epilogue);
    const double columns = Real(tiling.columns);
    rounds = Real(layout.blocks / tiling.round_blocks);
    slices = Real(layout.blocks * layout.block_slices()) / Real(tiling.passes);
    products = slices * Real(Volume(tiling.bricks));
    operand_lines = products * (64 + columns * (tiling.wgmma ? 1 : 4)) / 4;
    tensor_cycles = std::max(products * columns / 2, operand_lines);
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

  double rounds, slices, products, operand_lines, tensor_cycles, weights_bytes;
  double gather_instructions, loaded_bytes;
  double sums, boxes, arithmetic, totals, runs = 0, stored_bytes, partial_sectors;
};

}  // namespace

Collected RunsOf(const ConvProblem& problem, const ConvTiling& tiling) {
  const ConvEpilogue& epilogue = problem.epilogue;
  Collected runs;
  int64_t most = 0;
  for (int i = 0; i < std::ssize(epilogue.sinks); ++i) {
    const ConvEpilogue::Sink& sink = epilogue.sinks[i];
    const Type& type = sink.stored.source->type;
    const bool is_plain =
        sink.total == nullptr && !sink.channels_last && sink.stored.to_output.empty();
    if (!is_plain || Widened(type.dtype) != DType::kF32 || type.bytes() <= most) continue;
    most = type.bytes();
    runs.sink = i;
  }
  if (runs.sink < 0 || epilogue.stores_channels_last ||
      (tiling.single_phase_axes == 3 && problem.layout.axes[2].phases > 1))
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
  // Shared memory and L1 have one data path, which tensor cores read their operands through too.
  const double data_path = 1.08 * work.operand_lines + 0.079 * work.sums + 0.115 * work.boxes +
                           0.021 * work.loaded_bytes +
                           (work.runs > 0 ? 0.06 : 0.033) * work.stored_bytes + 14 * work.runs +
                           0.23 * work.partial_sectors;
  const double gather = 0.0034 * work.gather_instructions;
  const double finish = 0.035 * work.sums + 0.25 * work.boxes + 0.0033 * work.arithmetic +
                        11.5 * work.runs + 0.3 * work.totals;
  const double issue = gather + finish + 2.2 * threads + 21 * work.products;
  const double l2 = 0.036 * (work.weights_bytes + work.loaded_bytes) + 0.047 * work.stored_bytes +
                    1.9 * work.partial_sectors;
  const double finishing_threads =
      std::min(threads, Real(tiling.rows * std::min(tiling.items, tiling.item_threads)));
  const double latency = 1440 + 890 * work.rounds * Real(tiling.gather_calls) + 63 * work.slices +
                         0.58 * work.tensor_cycles +
                         0.027 * (work.loaded_bytes + work.stored_bytes) +
                         470 * (gather / threads + finish / finishing_threads);

  const double waves = Real(CeilDiv(tiling.blocks(problem.layout), device.multiprocessors));
  // The longest of these binds, and more so the closer the others come.
  constexpr double kPower = 4;
  double powers = 0;
  for (const double cycles : {0.8 * work.tensor_cycles, data_path, issue, l2,
                              latency / std::min(waves, Real(tiling.resident_blocks))})
    powers += std::pow(cycles, kPower);
  return waves * std::pow(powers, 1 / kPower) / (0.9 * device.clock_mhz);
}

}  // namespace opf
