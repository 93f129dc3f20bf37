#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/recurrent/schedule.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

std::string TileSource(const RecurrenceSchedule& schedule, const RecurrenceTiling& tiling) {
  return absl::StrCat(
      absl::Substitute(R"(#include "recurrent/recurrence.cuh"

struct Tile {
  using Weight = $0;
  static constexpr int kUnits = $1, kColumns = $2, kGates = $3, kStates = $4, kFed = $5;
  static int Column(int unit, int gate) {
    constexpr int kFirst[] = {$7};
    return unit * $6 + kFirst[gate];
  }
)",
                       schedule.sums->producer->operands[1]->dtype(), schedule.units,
                       schedule.columns, schedule.gates.size(), schedule.states, schedule.fed_state,
                       schedule.unit_stride, absl::StrJoin(schedule.gates, ", ")),
      absl::Substitute(R"(  static constexpr int kBlocks = $0, kOwn = $1, kRows = $2, kParts = $3;
  static constexpr int kChunks = $4, kHeld = $5, kSharedBytes = $6;
};
)",
                       tiling.blocks, tiling.own_units, tiling.rows, tiling.parts, tiling.chunks,
                       tiling.held, tiling.shared_bytes));
}

KernelCall EmitTiling(const RecurrenceSchedule& schedule, const RecurrenceTiling& tiling,
                      const PassOptions& options) {
  const Region& region = schedule.region;
  KernelWriter writer(region, options, nullptr, schedule.sums);
  writer.LeaveWaitToBody();
  writer.LoadFirst();
  const int weights = region.InputIndex(schedule.sums->producer->operands[1]);
  const std::string first = writer.Write(schedule.first, 4);
  const std::string cell = writer.Write(schedule.cell, 4);
  const std::string body = absl::Substitute(
      R"(  const auto first = [&](const Cell& at, auto give) {
$0  };
  const auto cell = [&](const Cell& at, int step, const f32* sums, const f32* states, auto multiply,
                        auto give) {
$1  };
  Recurrence<Tile>::Run(in$2, $3, extent, first, cell);
)",
      first, cell, weights, writer.sizes().Size(schedule.rows));
  return writer.Finish(
      {.variant = absl::Substitute("$0 rows on $1 blocks of $2 threads", tiling.rows, tiling.blocks,
                                   tiling.threads()),
       .extent = schedule.steps,
       .blocks = schedule.matrices * CeilDiv(schedule.rows, tiling.rows) * tiling.blocks,
       .threads = static_cast<int>(tiling.threads()),
       .cluster = static_cast<int>(tiling.blocks),
       .resident_blocks = 1,
       .shared_bytes = static_cast<int>(tiling.shared_bytes),
       .guards = {{Guard::Kind::kAligned, kVectorBytes, weights}}},
      EmitterKind::kRecurrent, body, TileSource(schedule, tiling));
}

}  // namespace

Launch EmitRecurrence(const Node& loop, const std::vector<bool>& is_weight,
                      const PassOptions& options) {
  const DeviceDescription& device = options.device;
  RecurrenceSchedule schedule = *ScheduleRecurrence(loop, device);
  Region& region = schedule.region;
  Cost cost{.bytes = region.stored_bytes()};
  for (size_t i = 0; i < is_weight.size(); ++i) {
    if (is_weight[i]) region.weights.push_back(region.inputs[i]);
    cost.bytes += region.inputs[i]->type.bytes();
  }
  const auto steps = static_cast<double>(schedule.steps);
  cost.flops = 2 * steps * static_cast<double>(schedule.sums->type.elements() * schedule.units);
  cost.arithmetic_us = cost.least_arithmetic_us =
      cost.flops / device.matmul_flops_per_us(DType::kF32, false);
  cost.time_us = 2 * device.rates().launch_us + steps * schedule.tilings[0].step_us;
  std::vector<Call> calls;
  for (const RecurrenceTiling& tiling : schedule.tilings) {
    calls.emplace_back(EmitTiling(schedule, tiling, options));
    if (!options.tunes) break;
  }
  return {.emitter = EmitterKind::kRecurrent,
          .origins = loop.origins,
          .cost = cost,
          .candidates = Candidates(std::move(calls))};
}

}  // namespace opf
