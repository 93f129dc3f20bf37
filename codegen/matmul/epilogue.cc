#include "codegen/matmul/epilogue.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

// The reduction that closes over a subtile is shared by its threads.
int64_t SharedLength(const Region& region, int64_t subtiles, int64_t subtile) {
  for (const Node* node : region.nodes) {
    if (IsReduce(node->op) && node->result()->type.elements() == subtiles)
      return ReductionLength(*node);
  }
  return subtile;
}

}  // namespace

ScalarProgram ScalarizeSubtiles(const GemmSchedule& schedule) {
  const Region region = schedule.region.WithInput(schedule.sums);
  ScalarProgram program;
  const int64_t across = schedule.problem.n / schedule.subtile;
  const int64_t subtiles = schedule.problem.batch * schedule.problem.m * across;
  const Index lane = program.Variable("lane", schedule.lanes, Varies::kPerColumn);
  const auto deal = [&](int64_t length) {
    if (length > kMaxSubtile || length % schedule.lanes != 0) {
      program.Refuse(Refusal::Kind::kTooLarge,
                     absl::StrCat("an epilogue's threads cannot share ", length, " values"));
      return std::vector<Column>(1);
    }
    const int64_t each = length / schedule.lanes;
    std::vector<Column> columns;
    columns.reserve(each);
    for (int64_t i = 0; i < each; ++i) columns.push_back({lane * each + i});
    return columns;
  };
  const RowShare share{
      .maps = SplitAxes({subtiles, SharedLength(region, subtiles, schedule.subtile)}, {1}),
      .row = program.Variable("row", schedule.problem.batch * schedule.problem.m,
                              Varies::kWithExtent) *
                 across +
             program.Variable("subtile", across, Varies::kWithinBlock),
      .has_row = program.MaskVariable("in_range", Varies::kWithExtent),
      .leads = program.MaskVariable("(lane == 0)", Varies::kWithinBlock),
      .columns = deal};
  ScalarizeRow(region, share, program);

  std::vector<bool> follows_sums;
  for (Scalar scalar = 0, size = program.size(); scalar < size; ++scalar) {
    const Instruction step = program[scalar];
    const bool reads_sums =
        step.kind == Instruction::Kind::kLoad && step.number == region.InputIndex(schedule.sums);
    follows_sums.push_back(reads_sums || std::ranges::any_of(step.dependencies(), [&](Scalar used) {
                             return follows_sums[used];
                           }));
    // Threads beyond the result would check indices that they made up.
    if (step.kind == Instruction::Kind::kCheckedIndex && follows_sums.back())
      program.Refuse(Refusal::Kind::kEpilogue, "an epilogue cannot gather by its sums");
    if (reads_sums &&
        !program.IsWithin(step.index + share.row * -schedule.subtile, schedule.subtile)) {
      program.Refuse(Refusal::Kind::kOtherThread, "it reads the sums of other threads");
    }
  }
  return program;
}

ScalarProgram ScalarizePair(const GemmSchedule& schedule, std::optional<int> staged_input) {
  const Region& region = schedule.region;
  ScalarProgram program;
  const Value* result = region.outputs[0];
  const int64_t columns = result->type.elements() / (schedule.problem.batch * schedule.problem.m);
  const Index row =
      program.Variable("row", schedule.problem.batch * schedule.problem.m, Varies::kWithExtent);
  Index column = program.Variable("pair", columns / 2, Varies::kWithinBlock) * 2;
  Index own = row * schedule.problem.n + column;
  if (columns < schedule.problem.n) {
    const Index run = program.Variable("(pair >> 2)", columns / 8, Varies::kWithinBlock) * 8;
    column = run + program.Variable("(pair & 3)", 4, Varies::kWithinBlock) * 2;
    own = row * schedule.problem.n + column + run;
  }
  const Index first = row * columns + column;
  const auto read = [&](const Index& position) {
    const Index further = position + own * -1;
    const int64_t at = further.constant;
    if (!further.terms.empty() || at < 0 || at % 8 > 1 || at / 8 >= schedule.problem.n / columns)
      return program.Refuse(Refusal::Kind::kOtherThread, "it reads another thread's sums");
    return program.Held("own", at / 8 * 4 + at % 8, schedule.sums->dtype());
  };
  OnChip on_chip{schedule.sums, read};
  if (staged_input) on_chip.staged = {region.inputs[*staged_input]};
  on_chip.read_staged = [&](size_t /*which*/, const Index& position) {
    if (position != first && position != first + 1)
      return program.Refuse(Refusal::Kind::kOtherThread, "it reads beyond its pair");
    const Scalar held = program.Held("staged", position == first ? 0 : 1, result->dtype());
    const DType dtype = on_chip.staged[0]->dtype();
    return dtype == result->dtype() ? held : program.Compute(Op::kCast, dtype, {held});
  };
  std::vector<Element> elements;
  for (const Value* output : region.outputs)
    elements.insert(elements.end(), {{output, first}, {output, first + 1}});
  program.HandOver("give", result->dtype(), ScalarizeValues(region, elements, program, on_chip));
  return program;
}

std::vector<FragmentTransform> ScalarizeTransforms(const GemmSchedule& schedule) {
  std::vector<FragmentTransform> transforms;
  const int64_t subtile = schedule.transform_width;
  int64_t first = 0;
  for (const Value* section : schedule.sums->producer->operands) {
    const int64_t width = section->shape()[1].constant();
    ScalarProgram& program = transforms.emplace_back(FragmentTransform{first / subtile}).program;
    if (width % subtile != 0) {
      program.Refuse(Refusal::Kind::kShapes, "a run lies in two sections");
      break;
    }
    const Index row =
        program.Variable("row", schedule.problem.m,
                         schedule.problem.m == 1 ? Varies::kWithinBlock : Varies::kWithExtent);
    const Index column = program.Variable("run", width / subtile, Varies::kWithinBlock) * subtile +
                         program.Variable("quad", 4, Varies::kWithinBlock) * 2;
    std::vector<Element> elements;
    std::vector<Index> held;
    for (int64_t i = 0; i < subtile / 4; ++i) {
      elements.push_back({section, row * width + column + (i / 2 * 8 + i % 2)});
      held.push_back(row * schedule.problem.n + column + (first + i / 2 * 8 + i % 2));
    }
    const auto read = [&](const Index& position) {
      const auto found = std::ranges::find(held, position);
      if (found == held.end())
        return program.Refuse(Refusal::Kind::kOtherThread, "it reads another thread's sums");
      return program.Held("own", found - held.begin());
    };
    program.HandOver(
        "give", section->dtype(),
        ScalarizeValues(schedule.region, elements, program, {schedule.accumulators, read}));
    first += width;
  }
  return transforms;
}

}  // namespace opf
