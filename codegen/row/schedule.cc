#include "codegen/row/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/loop/schedule.h"
#include "codegen/scalar/access.h"
#include "codegen/scalar/roofline.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

ReduceMaps RowsOf(const Node& reduction) {
  if (IsReduce(reduction.op)) {
    return SplitAxes(reduction.operands[0]->type.sizes(), reduction.reduce().axes);
  }
  return SplitAxes({reduction.result()->type.elements(), ReductionLength(reduction)}, {1});
}

// Whether the neighbours in memory of any large load or store are other rows, or other columns.
struct Directions {
  bool across = false, along = false;
};

Directions DirectionsOf(const ScalarProgram& program, std::vector<const Instruction*> accesses) {
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    if (program[scalar].kind == Instruction::Kind::kStore) accesses.push_back(&program[scalar]);
  }
  Directions directions;
  for (const Instruction* access : accesses) {
    const std::optional<Digit> digit = FastestDigit(program, *access);
    if (!access->per_column || !digit || digit->divisor != 1) continue;
    const Instruction& variable = program[digit->variable];
    if ((digit->count != 0 ? digit->count : variable.highest + 1) >= kMinCoalescedRun)
      (variable.per_column ? directions.along : directions.across) = true;
  }
  return directions;
}

Cost RowCost(const Region& region, const RowSchedule& schedule, const ScalarProgram& program,
             bool crosses_rows, const DeviceDescription& device) {
  const Work work = CountWork(program);
  const int repeated_loads = CountRepeatedLoads(program, false, device);
  const auto rows = static_cast<double>(schedule.maps.kept.extent());
  const double elements = rows * static_cast<double>(schedule.longest);
  const double threads = std::max(elements / 16, rows);
  const double blocks_per_row = schedule.strided                     ? 1.0 / 32
                                : device.architecture().has_clusters ? 8
                                                                     : 1;
  Cost cost =
      KernelCost(region, (work.per_column + repeated_loads) * elements + work.per_row * threads,
                 std::min(elements / kElementsPerBlock, rows * blocks_per_row), device);
  // Each such access of a warp then takes 32 transactions.
  if (crosses_rows && !schedule.strided) cost.time_us *= 4;
  // A thread waits for such loads one after another. A strided row has 32 threads at most.
  const int64_t passes = std::max<int64_t>(schedule.strided ? CeilDiv(schedule.longest, 32) : 1, 3);
  cost.time_us += static_cast<double>(2 * passes * repeated_loads) / device.clock_mhz;
  cost.time_us = std::max(cost.time_us, LoadLatencyUs(program, device));
  return cost;
}

OrRefusal<RowSchedule> ScheduleAlong(const Node& reduction, const Region& region,
                                     const DeviceDescription& device) {
  ScalarProgram program;
  RowSchedule schedule{.maps = RowsOf(reduction), .longest = 1};
  const int64_t rows = schedule.maps.kept.extent();
  const int64_t capacity = device.architecture().longest_row;
  const auto one_column = [&](int64_t length) -> std::vector<Column> {
    if (length > capacity) {
      program.Refuse(Refusal::Kind::kTooLarge,
                     absl::StrCat("a row of ", length,
                                  " elements does not fit on chip, which holds ", capacity));
    }
    schedule.longest = std::max(schedule.longest, length);
    return {{program.Variable(absl::StrCat("c", length), length, Varies::kPerColumn)}};
  };
  ScalarizeRow(region,
               {.maps = schedule.maps,
                .row = program.Variable("row", rows, Varies::kWithExtent),
                .columns = one_column},
               program);
  if (program.refusal()) return *program.refusal();
  const auto loads = LargeLoads(region, program, CheckedMul(rows, schedule.longest));
  const Directions directions = DirectionsOf(program, loads);
  schedule.strided = directions.across && schedule.longest <= kLongestStridedRow;
  schedule.transposes = schedule.strided && directions.along;

  const auto convolves = [](const Node* node) { return IsShortDepthwise(*node); };
  // A launch takes longer than loading so few again.
  constexpr int64_t kFewElements = 1 << 14;
  if (schedule.strided && rows * schedule.longest > kFewElements &&
      std::ranges::any_of(region.nodes, convolves)) {
    return Refusal{Refusal::Kind::kRepeatedWork,
                   "its threads would load each tap again, which a convolution alone does not"};
  }
  schedule.cost = RowCost(region, schedule, program, directions.across, device);
  schedule.instructions = CountWork(program).per_column;
  schedule.loaded_bytes = LoadedBytes(loads);
  return schedule;
}

}  // namespace

OrRefusal<RowSchedule> ScheduleRows(const Region& region, const DeviceDescription& device) {
  const Node* longest = nullptr;
  int64_t length = 1;
  for (const Node* node : region.nodes) {
    if (const int64_t own = ReductionLength(*node); own > length && !IsShortDepthwise(*node)) {
      longest = node;
      length = own;
    }
  }
  if (longest == nullptr) return Refusal{Refusal::Kind::kOtherEmitter};
  OrRefusal<RowSchedule> schedule = ScheduleAlong(*longest, region, device);
  if (length > kMaxUnrolledReduction) return schedule;
  // Short reductions suit the loop emitter, unless it would repeat them for each element of a row.
  const auto broadcasts = [&](const Node& node) {
    if (std::ranges::count(region.nodes, &node) == 0 || node.op == Op::kConcat) return Visit::kStop;
    return node.result()->type.elements() > longest->result()->type.elements() ? Visit::kFound
                                                                               : Visit::kFollow;
  };
  const bool repeats = region.outputs[0]->type.elements() > longest->result()->type.elements() &&
                       WalkUsers(longest->result(), INT32_MAX, broadcasts).found != nullptr;
  // Only the taps along a window's last axis are neighbours.
  const int64_t run =
      IsReduce(longest->op) && std::ranges::count(region.nodes, Op::kWindow, &Node::op) > 0
          ? longest->operands[0]->shape().back().constant()
          : length;
  const bool suits_rows =
      schedule && (repeats || (std::min(run, length) >= kMinCoalescedRun && !schedule->strided));
  if (suits_rows || !ScheduleLoop(region, device)) return schedule;
  return Refusal{Refusal::Kind::kOtherEmitter};
}

}  // namespace opf
