#include "codegen/recurrent/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/infer.h"

namespace opf {
namespace {

constexpr size_t kMostGates = 4;
constexpr int64_t kMostElements = int64_t{1} << 29;

Refusal Refuse(std::string reason) { return {Refusal::Kind::kShapes, std::move(reason)}; }

bool FitsInCell(const Node* node) {
  const Op op = node->op;
  return (IsElementwise(op) || IsView(op) || op == Op::kConcat || op == Op::kPad ||
          op == Op::kTake || op == Op::kIota) &&
         std::ranges::none_of(node->operands,
                              [](const Value* x) { return x->type.elements() == 0; });
}

// Which part of the state `value` is, in any float type and shape.
std::optional<int64_t> StateOf(const Value* value, const attr::Loop& loop) {
  while (value->producer->op == Op::kReshape || value->producer->op == Op::kConvert)
    value = value->producer->operands[0];
  const auto states = std::span(loop.body->inputs()).subspan(1, loop.states);
  const auto found = std::ranges::find(states, value);
  return found == states.end() ? std::nullopt : std::optional(found - states.begin());
}

struct OwnCell {
  Index row, unit, position;

  OwnCell(const RecurrenceSchedule& schedule, ScalarProgram& program) {
    row = program.Variable("Index(at.matrix)", schedule.matrices, Varies::kWithinBlock) *
          schedule.rows;
    row = row + program.Variable("Index(at.row)", schedule.rows, Varies::kWithinBlock);
    unit = program.Variable("Index(at.unit)", schedule.units, Varies::kWithinBlock);
    position = row * schedule.units + unit;
  }
};

void ScalarizeFirstState(RecurrenceSchedule& schedule) {
  ScalarProgram& program = schedule.first;
  const OwnCell own(schedule, program);
  std::vector<Element> elements;
  for (const Value* state : std::span(schedule.region.inputs).first(schedule.states))
    elements.push_back({state, own.position});
  program.HandOver("give", DType::kF32, ScalarizeValues(schedule.region, elements, program));
}

// It also finds the gates.
void ScalarizeCell(const Graph& body, RecurrenceSchedule& schedule) {
  ScalarProgram& program = schedule.cell;
  const OwnCell own(schedule, program);
  const Index step = program.Variable("Index(step)", schedule.steps, Varies::kWithExtent);
  const auto foreign = [&] {
    return program.Refuse(Refusal::Kind::kOtherThread, "a unit reads the values of other units");
  };
  const auto read_sum = [&](const Index& position) {
    const Index column = position + own.row * -schedule.columns;
    if (schedule.gates.empty() && !column.terms.empty())
      schedule.unit_stride = column.terms[0].second;
    if (column != own.unit * schedule.unit_stride + column.constant ||
        !program.IsWithin(column, schedule.columns))
      return foreign();
    const auto gate = std::ranges::find(schedule.gates, column.constant) - schedule.gates.begin();
    if (gate == std::ssize(schedule.gates)) schedule.gates.push_back(column.constant);
    return program.Held("sums", gate);
  };
  OnChip on_chip{schedule.sums, read_sum};
  on_chip.staged.assign(body.inputs().begin(), body.inputs().begin() + 1 + schedule.states);
  on_chip.read_staged = [&](size_t input, const Index& position) {
    if (input == 0) return program.FromIndex(step);
    return position == own.position ? program.Held("states", static_cast<int64_t>(input) - 1)
                                    : foreign();
  };
  program.HandOver("multiply", DType::kF32, {});
  std::vector<Element> elements;
  for (const Value* output : body.outputs()) elements.push_back({output, own.position});
  std::vector<Scalar> values = ScalarizeValues(schedule.region, elements, program, on_chip);
  const Scalar stores = program.MaskVariable("at.stores", Varies::kWithinBlock);
  const Scalar is_last = program.MaskVariable("(step + 1 == extent)", Varies::kWithExtent);
  const int64_t cells = schedule.matrices * schedule.rows * schedule.units;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const bool is_state = i < schedule.states;
    program.Store(i, body.outputs()[i]->dtype(), values[i],
                  is_state ? own.position : step * cells + own.position,
                  is_state ? program.Both(stores, is_last) : stores);
  }
  values.resize(schedule.states);
  program.HandOver("give", DType::kF32, values);
}

// Whether a block has room for its share of the weights.
bool Fit(const RecurrenceSchedule& schedule, const DeviceDescription& device,
         RecurrenceTiling& tiling) {
  constexpr int64_t kMostThreads = 512;
  constexpr int64_t kMostRegisters = 255;
  const Architecture& architecture = device.architecture();
  const int64_t gates = std::ssize(schedule.gates);
  tiling.own_units = RoundUp(CeilDiv(schedule.units, tiling.blocks), kWarp / tiling.parts);
  tiling.chunks = CeilDiv(schedule.units, 4 * tiling.parts);
  if (tiling.threads() > kMostThreads) return false;
  // A quarter of the registers serves a quarter of the warps.
  const int64_t registers =
      std::min(architecture.registers / RoundUp(tiling.threads(), 4 * kWarp), kMostRegisters);
  const int64_t others = 56 + tiling.rows * (gates + 8);
  tiling.held = std::min(tiling.chunks, (registers - others) / (4 * gates));
  const int64_t values =
      std::max(tiling.blocks * tiling.own_units, 4 * tiling.chunks * tiling.parts);
  const int64_t weight_bytes = ByteWidth(schedule.sums->producer->operands[1]->dtype());
  const int64_t spilled = (tiling.chunks - tiling.held) * gates * 4 * tiling.threads();
  tiling.shared_bytes = 8 * tiling.rows * values + spilled * weight_bytes + 32;
  if (tiling.held < 1 || tiling.shared_bytes > architecture.block_shared_bytes) return false;

  // Cycles: a step's dependent instructions, a trip through the cluster, and then the sums.
  const int64_t issued = tiling.chunks * tiling.rows * (4 * gates + 1) +
                         (tiling.chunks - tiling.held) * gates * 5 + 3 * tiling.rows * gates + 80;
  const int64_t cycles = (tiling.blocks > 1 ? 900 : 450) +
                         std::max(issued * CeilDiv(tiling.threads(), architecture.fp32_lanes),
                                  spilled * weight_bytes / 128);
  // Clusters do not fill every multiprocessor.
  const int64_t at_once = tiling.blocks > 2 ? device.multiprocessors * 10 / 11 / tiling.blocks
                                            : device.multiprocessors / tiling.blocks;
  const int64_t waves = CeilDiv(schedule.matrices * CeilDiv(schedule.rows, tiling.rows), at_once);
  tiling.step_us = device.CyclesToUs(static_cast<double>(cycles * waves));
  return true;
}

std::vector<RecurrenceTiling> ChooseTilings(const RecurrenceSchedule& schedule,
                                            const DeviceDescription& device) {
  constexpr size_t kMostTilings = 5;
  const int64_t most_blocks = device.architecture().has_clusters ? 8 : 1;
  std::vector<RecurrenceTiling> tilings;
  for (int64_t blocks = 1; blocks <= most_blocks; blocks *= 2) {
    for (int64_t rows = 1; rows < 2 * schedule.rows && rows <= 8; rows *= 2) {
      for (int64_t parts = 8; parts >= std::max<int64_t>(rows, 2); parts /= 2) {
        RecurrenceTiling tiling{.blocks = blocks, .rows = rows, .parts = parts};
        if (Fit(schedule, device, tiling)) tilings.push_back(tiling);
      }
    }
  }
  std::ranges::stable_sort(tilings, {}, &RecurrenceTiling::step_us);
  tilings.resize(std::min(tilings.size(), kMostTilings));
  return tilings;
}

}  // namespace

OrRefusal<RecurrenceSchedule> ScheduleRecurrence(const Node& loop,
                                                 const DeviceDescription& device) {
  const Graph& body = *loop.loop().body;
  RecurrenceSchedule schedule{.region = Region::OfBody(body),
                              .steps = loop.loop().trips.constant(),
                              .states = loop.loop().states};
  Region& region = schedule.region;
  region.inputs.erase(region.inputs.begin());
  region.outputs = loop.result_values();
  const auto matmul = std::ranges::find(region.nodes, Op::kMatMul, &Node::op);
  if (matmul == region.nodes.end() ||
      std::ranges::count_if(region.nodes, FitsInCell) + 1 != std::ssize(region.nodes))
    return Refuse("a step is not one matmul and elementwise work");
  schedule.sums = (*matmul)->result();
  const Value* weights = (*matmul)->operands[1];
  const std::optional<int64_t> fed = StateOf((*matmul)->operands[0], loop.loop());
  const auto [batch, rows, columns, units] = MeasureMatMul(**matmul);
  schedule.units = units.constant();
  schedule.columns = columns.constant();
  const int64_t cells = (*matmul)->operands[0]->type.elements();
  if (!fed || region.InputIndex(weights) < schedule.states || cells == 0 ||
      cells * schedule.columns != schedule.sums->type.elements() * schedule.units ||
      (weights->type.elements() != schedule.units * schedule.columns &&
       BatchOf(weights->shape()) != batch)) {
    return Refuse("a step does not multiply its state by weights");
  }
  schedule.fed_state = *fed;
  schedule.matrices = weights->type.elements() / (schedule.units * schedule.columns);
  schedule.rows = cells / (schedule.matrices * schedule.units);
  for (int64_t i = 0; i < std::ssize(body.outputs()); ++i) {
    const Type& type = body.outputs()[i]->type;
    if (type.elements() != cells || (i < schedule.states && type.dtype != DType::kF32) ||
        region.outputs[i]->type.elements() > kMostElements)
      return Refuse("its state is not one fp32 number for each unit");
  }
  if (Widened(weights->dtype()) != DType::kF32) return Refuse("its weights are not floats");
  ScalarizeFirstState(schedule);
  ScalarizeCell(body, schedule);
  if (schedule.cell.refusal()) return *schedule.cell.refusal();
  if (schedule.gates.empty() || schedule.gates.size() > kMostGates)
    return Refuse(absl::StrCat("a unit does not read 1 to ", kMostGates, " sums"));
  schedule.tilings = ChooseTilings(schedule, device);
  if (schedule.tilings.empty())
    return Refusal{Refusal::Kind::kTooLarge, "its weights do not fit on chip"};
  return schedule;
}

}  // namespace opf
