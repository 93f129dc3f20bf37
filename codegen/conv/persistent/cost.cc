#include "codegen/conv/persistent/cost.h"

#include <algorithm>
#include <numeric>

#include "codegen/conv/tilings.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

// How much there is of each thing in one tile. Instructions are those of warps.
struct WorkerTile {
  WorkerTile(const ConvProblem& problem, const PersistentTiling& tiling) {
    const CellForm& form = tiling.form;
    const PatchLayout& layout = form.layout();
    units = Real(tiling.units());
    mmas = Real(Volume(tiling.bricks) * form.parts * layout.blocks * form.products->count);
    operand_lines = mmas * Real(16 + (form.holds_weights ? 0 : form.width() / 4));
    tensor_cycles = std::max(mmas * Real(form.width() / 2), operand_lines);
    arithmetic = 4 * units * Real(form.instructions);

    const double runs = Real(4 * tiling.groups * tiling.runs_per_call * tiling.gather_calls());
    const int64_t run_units = tiling.run_bundles * tiling.run * std::ssize(layout.planes);
    loads = runs * Real(tiling.run_bundles * form.of_bundle.loads);
    gather_instructions =
        loads + runs * Real(20 + run_units * (problem.loads_channels_last ? 1 : 7));
    patch_lines = Real(tiling.gathered * run_units) / 8;
    const int64_t row_bytes = tiling.patch[3] * layout.axes[2].stride * problem.loaded_bytes;
    // Short rows waste part of the sectors at their ends.
    const int64_t waste = problem.loads_channels_last || tiling.tiles[3] == 1 ? 0 : kSectorBytes;
    loaded_bytes = Real((row_bytes + waste) * tiling.patch[1] * tiling.gathered_rows() *
                        layout.input_channels * layout.axes[0].residues * layout.axes[1].residues);

    const double tiles = Real(Volume(tiling.tiles) * form.panels());
    stored_bytes = Real(problem.stored_bytes) / tiles;
    const auto& [depth, height, width] = layout.axes;
    epilogue_bytes = Real(problem.epilogue_bytes) / tiles;
    memory_bytes = stored_bytes + epilogue_bytes +
                   Real(layout.batch * layout.groups * layout.input_channels * depth.input *
                        height.input * width.input * problem.loaded_bytes) /
                       tiles;
    totalled_sums = form.total_registers > 0 ? units * Real(form.sums()) : 0;
    CountStores(problem, tiling);
  }

  void CountStores(const ConvProblem& problem, const PersistentTiling& tiling) {
    const CellForm& form = tiling.form;
    const CollectedTile runs = CollectTile(problem, tiling);
    if (runs.sink < 0) return;
    const ConvEpilogue::Sink& sink = problem.epilogue.sinks[runs.sink];
    const int64_t width = ByteWidth(sink.stored.source->dtype());
    const int64_t row_bytes = problem.epilogue.SizesOf(sink)[3] * width;
    const int64_t aligned = std::gcd(std::gcd(row_bytes, runs.extents[3] * width), kSectorBytes);
    const double misaligned = 1 - Real(aligned) / kSectorBytes;
    const int64_t own = std::gcd(form.BoxOf(sink.per_window)[3] * width, int64_t{16});
    const double stores = Real(Volume(runs.extents) * width) / Real(32 * own);
    if (tiling.collected.sink >= 0) {
      collected_stores = stores;
      collected_bytes = Real(Volume(runs.extents) * width);
      collected_runs = Real(runs.runs());
      partial_sectors = 2 * collected_runs * (1 - Real(runs.word * width) / kSectorBytes) /
                        Real(std::min(tiling.strip, tiling.joined_tiles));
      return;
    }
    // Each instruction stores a piece of eight cells for each of four channels.
    const int64_t piece =
        8 * form.cell[3] * sink.per_window[3] / problem.epilogue.window[3] * width;
    pieces = (form.holds_weights ? 8 : 4) * stores;
    const bool has_gaps = 8 / form.held_cells() * own < std::max(piece, kSectorBytes);
    partial_sectors =
        pieces * (has_gaps ? Real(CeilDiv(piece, kSectorBytes)) + misaligned : 2 * misaligned);
  }

  double units, mmas, operand_lines, tensor_cycles, arithmetic;
  double loads, gather_instructions, patch_lines, loaded_bytes;
  double stored_bytes, epilogue_bytes, memory_bytes, totalled_sums;
  double collected_stores = 0, collected_bytes = 0, collected_runs = 0, pieces = 0,
         partial_sectors = 0;
};

double LatencyOfWorker(const WorkerTile& work, const PersistentTiling& tiling, double finish,
                       double moving, const PersistentConvRates& rates) {
  const double groups = Real(tiling.groups);
  const double unit_alone =
      rates.latency.unit +
      (work.tensor_cycles + rates.latency.mma * work.mmas + rates.latency.finish * finish) /
          work.units;
  return Real(CeilDiv(tiling.units(), tiling.groups)) *
             std::max(unit_alone, (work.tensor_cycles * groups + finish) / work.units) +
         rates.latency.moving * moving / groups +
         rates.latency.collected_byte * work.collected_bytes +
         rates.latency.epilogue_byte * work.epilogue_bytes;
}

// Each of two groups does half of the tile, one step after another.
double LatencyInTurns(const WorkerTile& work, double issue, const PersistentConvRates& rates) {
  return (work.tensor_cycles + rates.turns.issue * issue + rates.turns.unit * work.units) / 2 +
         rates.latency.epilogue_byte * work.epilogue_bytes;
}

}  // namespace

double PredictUs(const ConvProblem& problem, const PersistentTiling& tiling,
                 const DeviceDescription& device) {
  const WorkerTile work(problem, tiling);
  const PersistentConvRates& rates = device.rates().persistent_conv;
  const auto& per_path = rates.data_path;
  const double groups = Real(tiling.groups);
  // A patch's loads wait behind the threads' own stores, unless they are issued ahead of them.
  const bool loads_wait = work.pieces > 0 && !tiling.holds_next_patch;
  const double data_path =
      work.operand_lines + per_path.patch_line * work.patch_lines + per_path.load * work.loads +
      per_path.loaded_byte * work.loaded_bytes + work.collected_stores +
      per_path.piece * work.pieces +
      (loads_wait ? per_path.blocking_byte : per_path.stored_byte) * work.stored_bytes;
  const double finish = rates.issue.arithmetic * work.arithmetic + rates.issue.unit * work.units +
                        rates.issue.totalled_sum * work.totalled_sums;
  const double moving = rates.issue.gather_instruction * work.gather_instructions +
                        rates.issue.run * work.collected_runs + rates.issue.group * groups;
  const double memory =
      rates.memory.byte * work.memory_bytes + rates.memory.partial_sector * work.partial_sectors;
  const double latency = tiling.form.holds_weights
                             ? LatencyInTurns(work, finish + moving, rates)
                             : LatencyOfWorker(work, tiling, finish, moving, rates);
  const int64_t strips =
      CeilDiv(tiling.tiles[0] * tiling.image_strips() * tiling.form.panels(), tiling.blocks);
  const double in_turn = Real(CeilDiv(strips, tiling.workers)) / Real(strips);
  const double tile =
      SoftMaximum({work.tensor_cycles, data_path, finish + moving, memory, latency * in_turn}) *
      (tiling.spare_registers < rates.tight_registers ? rates.tight_factor : 1);
  return device.CyclesToUs(rates.start + rates.weights_byte * Real(tiling.form.weights_bytes()) +
                           Real(strips * (tiling.strip + tiling.lead_rows())) * tile);
}

}  // namespace opf
