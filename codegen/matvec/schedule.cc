#include "codegen/matvec/schedule.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "codegen/scalar/roofline.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

constexpr int64_t kMostMatVecRows = 4;
// What the 1,024 threads of a group hold, with 4 vectors each.
constexpr int64_t kMostMatVecRowBytes = 64 << 10;
constexpr int64_t kMostDots = 4;
constexpr int64_t kLongestPairDistance = 128;

std::vector<MatVecSection> FindSections(const Region& region, const MatVecSchedule& schedule) {
  std::set<int64_t> ends = {schedule.columns};
  for (const MatVecPart& part : schedule.parts) ends.insert({part.first, part.first + part.width});
  for (const Node* node : region.nodes) {
    if (node->role != Role::kColumnSections ||
        node->result()->shape() != Shape{schedule.rows, schedule.columns})
      continue;
    int64_t end = 0;
    for (const Value* part : node->operands) ends.insert(end += part->shape()[1].constant());
  }
  ends.erase(0);
  std::vector<MatVecSection> sections;
  sections.reserve(ends.size());
  int64_t first = 0;
  for (const int64_t end : ends) {
    sections.push_back({first, end - first});
    first = end;
  }
  return sections;
}

// Where `part` was cut from the columns. Any other answer would only cost more dot products.
int64_t FirstColumnOf(const Region& region, const Value* part, int64_t width) {
  constexpr int kMostSteps = 16;
  while (width > 0 && (part->producer->op == Op::kConcat || part->producer->op == Op::kReshape)) {
    const Value* front = part->producer->operands[0];
    width = width * front->type.elements() / part->type.elements();
    part = front;
  }
  const Node* cut = WalkProducers(part, kMostSteps, [&](const Node& node) {
                      if (std::ranges::count(region.nodes, &node) == 0) return Visit::kStop;
                      const Type& type = node.result()->type;
                      return node.op == Op::kSlice && type.elements() == part->type.elements() &&
                                     type.rank() > 0 && type.shape.back() == width
                                 ? Visit::kFound
                                 : Visit::kFollow;
                    }).found;
  return cut == nullptr ? 0 : cut->slice().starts.back().constant();
}

bool CanCopyKeptSlices(const Region& region, size_t output) {
  ScalarProgram program;
  ScalarizeKeptSlices(region, output, 1, program);
  return !program.refusal() && region.outputs[output]->type.elements() <= kMostUpdatedElements;
}

// With one column standing for all that a thread has.
ScalarProgram ScalarizeUnit(const Region& region, const MatVecSchedule& schedule,
                            const MatVecSection& section) {
  ScalarProgram program;
  const auto one_column = [&](int64_t length) -> std::vector<Column> {
    if (length > schedule.k) {
      program.Refuse(Refusal::Kind::kTooLarge,
                     absl::StrCat("its threads hold rows of ", schedule.k, ", not of ", length));
    }
    return {{program.Variable(absl::StrCat("c", length), length, Varies::kPerColumn)}};
  };
  ScalarizeGroup(region, schedule, section, 1, one_column, program);
  return program;
}

// With the matmul itself.
absl::flat_hash_set<const Node*> NodesBehind(const Region& region, const Node& matvec) {
  absl::flat_hash_set<const Node*> behind = {&matvec};
  const auto is_behind = [&](const Value* value) { return behind.contains(value->producer); };
  for (const Node* node : region.nodes) {
    if (std::ranges::any_of(node->operands, is_behind)) behind.insert(node);
  }
  return behind;
}

// False if the outputs do not suit it.
bool SortOutputs(const Region& region, MatVecSchedule& schedule) {
  const absl::flat_hash_set<const Node*> behind = NodesBehind(region, *schedule.matvec);
  const auto is_behind = [&](const Value* value) { return behind.contains(value->producer); };
  int64_t most = 0;
  for (const Value* output : region.outputs) {
    if (is_behind(output) && !AsSliceUpdate(region, output))
      most = std::max(most, output->type.elements());
  }
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    if (const std::optional<SliceUpdate> slice = AsSliceUpdate(region, region.outputs[i])) {
      if (!is_behind(slice->part) || is_behind(slice->index) ||
          slice->part->type.elements() % schedule.rows != 0 || !CanCopyKeptSlices(region, i))
        return false;
      const int64_t width = slice->part->type.elements() / schedule.rows;
      schedule.parts.push_back({i, FirstColumnOf(region, slice->part, width), width, slice});
      continue;
    }
    const bool is_result = is_behind(region.outputs[i]);
    const int64_t elements = region.outputs[i]->type.elements();
    if (is_result && elements > 0 && elements < most && elements % schedule.rows == 0) {
      const int64_t width = elements / schedule.rows;
      schedule.parts.push_back({i, FirstColumnOf(region, region.outputs[i], width), width});
      continue;
    }
    if (is_result) schedule.columns = most / schedule.rows;
    if (elements != schedule.rows * (is_result ? schedule.columns : schedule.k)) return false;
    (is_result ? schedule.results : schedule.others).push_back(i);
  }
  const auto fits = [&](const MatVecPart& part) {
    return part.first + part.width <= schedule.columns;
  };
  return schedule.columns <= schedule.matvec->result()->shape()[1].constant() &&
         std::ranges::all_of(schedule.parts, fits);
}

int64_t CountLoadsOf(int input, const ScalarProgram& program) {
  const std::vector<bool> live = program.Live();
  int64_t loads = 0;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (live[scalar] && load.kind == Instruction::Kind::kLoad && load.number == input) ++loads;
  }
  return loads;
}

}  // namespace

bool SuitsMatVec(int64_t rows, int64_t columns, int64_t k, DType weights,
                 const DeviceDescription& device) {
  // Beyond this, the arithmetic for several rows would take longer than tensor cores do.
  constexpr double kMostArithmeticUs = 0.25;
  const int64_t row_bytes = k * ByteWidth(weights);
  if (rows < 1 || rows > kMostMatVecRows || columns < 8 || k < 16 ||
      row_bytes % kTileAlignment != 0 || row_bytes * rows > kMostMatVecRowBytes)
    return false;
  return static_cast<double>((rows - 1) * columns * k) <=
         kMostArithmeticUs * device.instructions_per_us();
}

void ScalarizeGroup(const Region& region, const MatVecSchedule& schedule,
                    const MatVecSection& section, int64_t units,
                    std::function<std::vector<Column>(int64_t length)> columns,
                    ScalarProgram& program) {
  const int64_t distance = section.pair_distance;
  Index first = program.Variable("group", section.units() / units, Varies::kWithinBlock) * units;
  if (distance > 0)
    first = program.Divide(first, distance) * (2 * distance) + program.Remainder(first, distance);
  GroupStores stores{.at_positions = schedule.results};
  if (section.first == 0) {
    stores.whole = schedule.others;
    stores.width = schedule.k;
    stores.stores_whole = program.MaskVariable("is_first_group", Varies::kWithinBlock);
  }
  const auto positions = [&](int64_t first_column, int64_t width) {
    std::vector<Index> all;
    for (int64_t row = 0; row < schedule.rows; ++row) {
      for (int64_t unit = 0; unit < units; ++unit) {
        all.push_back(first + (row * width + section.first - first_column + unit));
        if (distance > 0) all.push_back(all.back() + distance);
      }
    }
    return all;
  };
  stores.positions = positions(0, schedule.columns);
  for (const MatVecPart& part : schedule.parts) {
    if (part.first <= section.first && section.first < part.first + part.width)
      (part.slice ? stores.in_slices : stores.in_parts)
          .emplace_back(part.output, positions(part.first, part.width));
  }
  ScalarizeInGroup(region,
                   {.maps = SplitAxes({schedule.rows * schedule.columns, schedule.k}, {1}),
                    .has_row = program.MaskVariable("has_group", Varies::kWithinBlock),
                    .leads = program.MaskVariable("(lane == 0)", Varies::kWithinBlock),
                    .columns = std::move(columns)},
                   stores, program);
}

OrRefusal<MatVecSchedule> ScheduleMatVec(const Region& region, const Node& matvec,
                                         const DeviceDescription& device) {
  const int weights = region.InputIndex(matvec.operands[1]);
  if (weights < 0) return Refusal{Refusal::Kind::kOperand, "it reads its weights from memory"};
  const Ints sizes = matvec.result()->type.sizes();
  MatVecSchedule schedule{&matvec, sizes[0], sizes[1], ReductionLength(matvec)};
  if (!SortOutputs(region, schedule)) {
    return Refusal{
        Refusal::Kind::kShapes,
        "a matrix-vector kernel stores only rows like its input's, its result, and runs of that"};
  }
  double instructions = 0;
  int64_t dots = 0;
  for (MatVecSection section : FindSections(region, schedule)) {
    ScalarProgram program = ScalarizeUnit(region, schedule, section);
    if (program.refusal()) return *program.refusal();
    section.dots = CountLoadsOf(weights, program);
    const bool may_share = section.dots * schedule.columns > sizes[1];
    for (int64_t distance = 1; may_share && distance <= kLongestPairDistance; ++distance) {
      if (section.width % (2 * distance) != 0) continue;
      MatVecSection paired{section.first, section.width, distance};
      ScalarProgram shared = ScalarizeUnit(region, schedule, paired);
      paired.dots = CountLoadsOf(weights, shared);
      if (shared.refusal() || paired.dots * paired.units() >= section.dots * section.units())
        continue;
      section = paired;
      program = std::move(shared);
    }
    if (section.dots > kMostDots) {
      return Refusal{
          Refusal::Kind::kEpilogue,
          absl::StrCat("a matrix-vector kernel combines at most ", kMostDots, " columns")};
    }
    // Where the GPU is full, a group takes several units, which share the work on the input.
    constexpr double kUsualUnits = 2;
    const Work work = CountWork(program);
    instructions +=
        static_cast<double>(section.units()) / kUsualUnits *
        static_cast<double>(work.per_column * schedule.k + int64_t{work.per_row} * kWarp);
    dots += section.dots * section.units();
    schedule.sections.push_back(section);
  }
  schedule.cost = KernelCost(region, instructions, device.multiprocessors, device);
  const int64_t again = std::max<int64_t>(dots - sizes[1], 0);
  schedule.cost.time_us += device.MemoryUs(again * matvec.operands[1]->type.bytes() / sizes[1]);
  return schedule;
}

}  // namespace opf
