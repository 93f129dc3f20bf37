#include "codegen/attention/schedule.h"

#include <algorithm>
#include <map>
#include <set>

#include "codegen/attention/cost.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

// Those of one group of warps.
constexpr int64_t kMostJoinedQueries = 64;

Value* WithRole(const Region& region, Role role) {
  const auto found =
      std::ranges::find_if(region.nodes, [&](const Node* node) { return node->role == role; });
  return found == region.nodes.end() ? nullptr : (*found)->result();
}

HeadTensor ReadThroughViews(const Region& region, const Value* value) {
  HeadTensor tensor{.rows = value->shape()[1].constant(), .columns = value->shape()[2].constant()};
  for (; region.InputIndex(value) < 0; value = value->producer->operands[0]) {
    if (value->producer->op != Op::kReshape) tensor.to_buffer.push_back(ViewMap(*value->producer));
  }
  tensor.argument = region.InputIndex(value);
  return tensor;
}

// Finds where the weighted values are stored, if that is all that happens to them.
bool FollowStores(const Region& region, const Node& weighted_values, AttentionSchedule& schedule) {
  const Value* output = region.outputs[0];
  if (region.outputs.size() != 1 || Widened(output->dtype()) != DType::kF32) return false;
  std::vector<IndexMap>& maps = schedule.result.to_buffer;
  for (const Node* node = output->producer; node != &weighted_values;
       node = node->operands[0]->producer) {
    if (node->op == Op::kTranspose) {
      maps.insert(maps.begin(), InverseMap(*node));
    } else if (node->op != Op::kReshape && node->op != Op::kConvert) {
      return false;
    }
  }
  return schedule.result.Pitch(schedule.heads, output->dtype()).has_value();
}

// Heads with few queries that share their keys become one, so that the keys are read once.
void JoinHeads(AttentionSchedule& schedule, DType result, int64_t most_queries) {
  for (int64_t count = most_queries / schedule.queries.rows; count > 1; --count) {
    if (schedule.heads % count != 0) continue;
    AttentionSchedule joined = schedule;
    joined.heads /= count;
    joined.queries.rows = joined.result.rows = count * schedule.queries.rows;
    joined.keys.heads_apart = joined.values.heads_apart = count;
    const auto fits = [&](const HeadTensor& tensor) {
      return tensor.Pitch(joined.heads, &tensor == &joined.result ? result : schedule.dtype);
    };
    if (fits(joined.keys) && fits(joined.values) && fits(joined.queries) && fits(joined.result)) {
      schedule = joined;
      return;
    }
  }
}

// The fastest way without tensor cores, if that beats them.
std::optional<AttentionSchedule> WithVectors(const AttentionSchedule& alone, DType result,
                                             const PassOptions& options) {
  constexpr int64_t kMostQueries = 4;
  constexpr int64_t kMostRowBytes = 512;
  const int64_t row_bytes =
      std::max(alone.keys.columns, alone.values.columns) * ByteWidth(alone.dtype);
  if (row_bytes > kMostRowBytes || options.mma_sync) return std::nullopt;
  std::optional<AttentionSchedule> best;
  AttentionSchedule on_tensor_cores = alone;
  JoinHeads(on_tensor_cores, result, kMostJoinedQueries);
  double least_us = PredictFewQueriesUs(on_tensor_cores, options.device);
  for (int64_t queries = alone.queries.rows; queries <= kMostQueries; ++queries) {
    AttentionSchedule schedule = alone;
    JoinHeads(schedule, result, queries);
    const int most_blocks = options.device.architecture().has_clusters ? 8 : 1;
    for (schedule.vector_blocks = 1; schedule.vector_blocks <= most_blocks;
         schedule.vector_blocks *= 2) {
      if (const double time_us = PredictFewQueriesUs(schedule, options.device); time_us < least_us)
        std::tie(best, least_us) = std::pair(schedule, time_us);
    }
  }
  return best;
}

Index FirstOfRow(const AttentionSchedule& schedule, ScalarProgram& program) {
  return (program.Variable("head", schedule.heads, Varies::kWithExtent) * schedule.queries.rows +
          program.Variable("row", schedule.queries.rows, Varies::kWithinBlock)) *
         schedule.keys.rows;
}

// Where one logit reads each input, for those that it reads in one place.
std::map<int64_t, Index> LoadsOfLogit(const Region& region, const AttentionSchedule& schedule,
                                      const Index& position, ScalarProgram& program) {
  const Scalar first = program.size();
  const auto any_score = [&](const Index& /*position*/) { return program.Held("scores", 0); };
  ScalarizeValues(region, {{schedule.logits, position}}, program, {schedule.scores, any_score});
  std::map<int64_t, Index> places;
  std::set<int64_t> others;
  for (Scalar scalar = first; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind == Instruction::Kind::kLoad &&
        (!places.emplace(load.number, load.index).second || load.mask != kAlways))
      others.insert(load.number);
  }
  for (const int64_t input : others) places.erase(input);
  return places;
}

// Where masks leave most tiles plain, those read nothing.
std::vector<Bias> FindBiases(const Region& region, const AttentionSchedule& schedule) {
  constexpr size_t kMostBiases = 2;
  if (schedule.logits == nullptr || schedule.key_range[2] != nullptr || !IsHalf(schedule.dtype))
    return {};
  ScalarProgram program;
  const Index head = program.Variable("head", schedule.heads, Varies::kWithinBlock);
  const Index row = program.Variable("row", schedule.queries.rows, Varies::kPerColumn);
  const Index key = program.Variable("key", schedule.keys.rows, Varies::kPerColumn);
  const auto is_aligned = [](int64_t elements) { return elements * 2 % kTileAlignment == 0; };
  std::vector<Bias> biases;
  for (const auto& [input, place] :
       LoadsOfLogit(region, schedule,
                    (head * schedule.queries.rows + row) * schedule.keys.rows + key, program)) {
    const auto* const along_rows = std::ranges::find_if(
        place.terms, [&](const auto& term) { return Index{0, {{term.first, 1}}} == row; });
    if (along_rows == place.terms.end() || region.inputs[input]->dtype() != schedule.dtype)
      continue;
    const int64_t pitch = along_rows->second;
    const Index start = place + row * -pitch + key * -1;
    const auto is_of_head = [&](const auto& term) {
      return is_aligned(term.second) &&
             program[term.first].kind != Instruction::Kind::kCheckedIndex;
    };
    if (pitch > 0 && pitch <= INT32_MAX && is_aligned(pitch) && !program.IsPerColumn(start) &&
        is_aligned(start.constant) && std::ranges::all_of(start.terms, is_of_head))
      biases.push_back({static_cast<int>(input), pitch});
  }
  biases.resize(std::min(biases.size(), kMostBiases));
  return biases;
}

}  // namespace

std::optional<int64_t> HeadTensor::Pitch(int64_t heads, DType dtype) const {
  ScalarProgram program;
  const Index head = program.Variable("head", heads, Varies::kWithinBlock) * heads_apart +
                     program.Variable("skipped", heads_apart, Varies::kPerColumn);
  const Index row = program.Variable("row", rows, Varies::kPerColumn);
  const Index column = program.Variable("column", columns, Varies::kPerColumn);
  const Index place = program.ApplyInTurn(to_buffer, (head * rows + row) * columns + column);
  const auto* const along_rows = std::ranges::find_if(
      place.terms, [&](const auto& term) { return Index{0, {{term.first, 1}}} == row; });
  const int64_t pitch = along_rows == place.terms.end() ? columns : along_rows->second;
  const Index start = place + row * -pitch + column * -1;
  const auto is_aligned = [&](int64_t elements) {
    return elements * ByteWidth(dtype) % kTileAlignment == 0;
  };
  const bool fits = pitch > 0 && pitch <= INT32_MAX && !program.IsPerColumn(start) &&
                    is_aligned(pitch) && is_aligned(start.constant) &&
                    std::ranges::all_of(start.terms, is_aligned, [](auto& t) { return t.second; });
  return fits ? std::optional(pitch) : std::nullopt;
}

Index HeadTensor::Start(const Index& head, ScalarProgram& program) const {
  return program.ApplyInTurn(to_buffer, head * (heads_apart * rows * columns));
}

OrRefusal<AttentionSchedule> ScheduleAttention(const Region& region, const PassOptions& options) {
  Value* scores = WithRole(region, Role::kScores);
  const Node& first = *scores->producer;
  const Node& second = *WithRole(region, Role::kWeightedValues)->producer;
  AttentionSchedule schedule{.heads = scores->shape()[0].constant(),
                             .queries = ReadThroughViews(region, first.operands[0]),
                             .keys = ReadThroughViews(region, first.operands[1]),
                             .values = ReadThroughViews(region, second.operands[1]),
                             .dtype = first.operands[0]->dtype(),
                             .scale = first.matmul().alpha,
                             .scores = scores,
                             .logits = WithRole(region, Role::kLogits),
                             .filled_keys = WithRole(region, Role::kFilledKeys)};
  schedule.result = {.argument = static_cast<int>(region.inputs.size()),
                     .rows = schedule.queries.rows,
                     .columns = schedule.values.columns};
  if (!FollowStores(region, second, schedule)) {
    return Refusal{Refusal::Kind::kEpilogue, "attention only permutes its result as it stores it"};
  }
  for (size_t i = 0; i < schedule.key_range.size(); ++i)
    schedule.key_range[i] = WithRole(region, kKeyRangeRoles[i]);
  if (WithRole(region, Role::kZeroesBlindRows) != nullptr) schedule.zeroes = Zeroes::kBlindRows;
  if (WithRole(region, Role::kZeroesNaNRows) != nullptr) schedule.zeroes = Zeroes::kNaNRows;
  if (auto with_vectors = WithVectors(schedule, region.outputs[0]->dtype(), options)) {
    schedule = std::move(*with_vectors);
  } else {
    JoinHeads(schedule, region.outputs[0]->dtype(),
              schedule.has_large_heads() ? kRowsOfStrip : kMostJoinedQueries);
  }
  if (schedule.vector_blocks == 0) schedule.biases = FindBiases(region, schedule);
  schedule.cost = AttentionCost(region, schedule, options);
  return schedule;
}

ScalarProgram ScalarizeFilledKeys(const Region& region, const AttentionSchedule& schedule) {
  ScalarProgram program;
  program.HandOver("give", DType::kI32,
                   ScalarizeValues(region, {{schedule.filled_keys, {}}}, program));
  return program;
}

ScalarProgram ScalarizeStarts(const Region& region, const AttentionSchedule& schedule, int staged) {
  ScalarProgram program;
  const Index head = program.Variable("head", schedule.heads, Varies::kWithExtent);
  std::vector<Scalar> starts;
  for (const HeadTensor* tensor :
       {&schedule.queries, &schedule.keys, &schedule.values, &schedule.result}) {
    starts.push_back(program.FromIndex(tensor->Start(head, program)));
  }
  if (staged > 0) {
    const std::map<int64_t, Index> places = LoadsOfLogit(
        region, schedule, head * (schedule.queries.rows * schedule.keys.rows), program);
    for (const Bias& bias : std::span(schedule.biases).first(staged))
      starts.push_back(program.FromIndex(places.at(bias.argument)));
  }
  program.HandOver("give", DType::kI64, starts);
  return program;
}

ScalarProgram ScalarizeKeyRange(const Region& region, const AttentionSchedule& schedule) {
  ScalarProgram program;
  const Index first = FirstOfRow(schedule, program);
  std::vector<Scalar> parts = {
      program.FromIndex({}), program.FromIndex({schedule.keys.rows, {}}),
      program.Literal(Tensor::Scalar(DType::kBool, schedule.logits == nullptr ? 1 : 0)),
      program.Literal(Tensor::Scalar(DType::kBool, 0))};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (schedule.key_range[i] != nullptr)
      parts[i] = ScalarizeValues(region, {{schedule.key_range[i], first}}, program)[0];
  }
  program.HandOver("give", DType::kI64, parts);
  return program;
}

ScalarProgram ScalarizeLogits(const Region& region, const AttentionSchedule& schedule, int staged) {
  ScalarProgram program;
  const int64_t keys = schedule.keys.rows;
  const auto key = [&](const char* name, int64_t count) {
    return program.Variable(name, count, Varies::kWithinBlock);
  };
  const Index row = FirstOfRow(schedule, program);
  const Index first = row + (keys % 2 == 0 ? key("pair", keys / 2) * 2 : key("first_key", keys));
  const Index second = keys % 2 == 0 ? first + 1 : row + key("second_key", keys);
  const auto read = [&](const Index& position) {
    const std::optional<Scalar> sum = ReadPair({first, second}, position, DType::kF32, program);
    if (!sum) return program.Refuse(Refusal::Kind::kOtherThread, "a logit reads another's score");
    return program.Compute(Op::kMul, DType::kF32,
                           {*sum, program.Literal(Tensor::Scalar(DType::kF32, schedule.scale))});
  };
  OnChip on_chip{schedule.scores, read};
  for (const Bias& bias : std::span(schedule.biases).first(staged))
    on_chip.staged.push_back(region.inputs[bias.argument]);
  std::vector<Scalar> logits;
  on_chip.read_staged = [&](size_t which, const Index& /*position*/) {
    return program.Held("staged", static_cast<int64_t>(2 * which + logits.size()), schedule.dtype);
  };
  for (const Index& position : {first, second})
    logits.push_back(ScalarizeValues(region, {{schedule.logits, position}}, program, on_chip)[0]);
  program.HandOver("give", DType::kF32, logits);
  return program;
}

}  // namespace opf
