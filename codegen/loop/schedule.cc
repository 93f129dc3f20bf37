#include "codegen/loop/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/roofline.h"
#include "codegen/library/cudnn.h"
#include "codegen/library/cublaslt.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kElementsPerBlock = 256;
// Parameters are limited to 4 KB on older drivers.
constexpr size_t kMaxArguments = 500;

// The loads that make up most of a kernel's traffic.
std::vector<const Instruction*> LargeLoads(const Region& region, const ScalarProgram& program,
                                           int64_t domain) {
  int64_t largest = 0;
  for (const Value* input : region.inputs) largest = std::max(largest, input->type.elements());
  std::vector<const Instruction*> loads;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind != Kind::kLoad) continue;
    const int64_t elements = region.inputs[load.number]->type.elements();
    if (elements * 4 > std::min(largest, domain)) loads.push_back(&load);
  }
  return loads;
}

int64_t LoadedBytes(const std::vector<const Instruction*>& loads) {
  int64_t bytes = 0;
  for (const Instruction* load : loads) bytes += ByteWidth(load->dtype);
  return bytes;
}

// A digit of a variable: variable / divisor % count, with a count of 0 for "no limit".
struct Digit {
  Scalar variable;
  int64_t divisor, count;
};

std::optional<Digit> AsDigit(const ScalarProgram& program, Scalar scalar) {
  const Instruction& instruction = program[scalar];
  if (instruction.kind == Kind::kVariable) return Digit{scalar, 1, 0};
  const Index::Terms& terms = instruction.index.terms;
  if (terms.size() != 1 || terms[0].second != 1) return std::nullopt;
  std::optional<Digit> digit = AsDigit(program, terms[0].first);
  if (!digit || digit->count != 0) return std::nullopt;
  (instruction.kind == Kind::kQuotient ? digit->divisor : digit->count) = instruction.number;
  return digit;
}

// The digit along which a load's addresses lie closest together.
std::optional<Digit> FastestDigit(const ScalarProgram& program, const Instruction& load) {
  std::optional<Digit> fastest;
  int64_t smallest_stride = kMinCoalescedRun / 2 + 1;
  for (const auto& [scalar, stride] : load.index.terms) {
    const std::optional<Digit> digit = AsDigit(program, scalar);
    if (!digit || std::abs(stride) > smallest_stride) continue;
    // On a tie, as in overlapping windows, the kernel's own variable wins.
    if (std::abs(stride) == smallest_stride && program[digit->variable].per_column) continue;
    smallest_stride = std::abs(stride);
    fastest = digit;
  }
  return fastest;
}

std::optional<LoopSchedule::Transposed> FindTransposed(const ScalarProgram& program,
                                                       const std::vector<const Instruction*>& loads,
                                                       int64_t elements) {
  for (const Instruction* load : loads) {
    const std::optional<Digit> digit = FastestDigit(program, *load);
    const auto follows_width = [&](const auto& term) {
      const std::optional<Digit> other = AsDigit(program, term.first);
      return other && other->divisor == 1;
    };
    if (!digit || digit->divisor < kMinCoalescedRun ||
        std::ranges::none_of(load->index.terms, follows_width)) {
      continue;
    }
    const int64_t height = digit->count != 0 ? digit->count : elements / digit->divisor;
    if (height >= kMinCoalescedRun && elements % (height * digit->divisor) == 0) {
      return LoopSchedule::Transposed{height, digit->divisor};
    }
  }
  return std::nullopt;
}

Schedule ScheduleLoop(const Region& region, const DeviceDescription& device) {
  const int64_t elements = region.outputs[0]->type.elements();
  for (const Value* output : region.outputs) {
    if (output->type.elements() != elements) {
      throw Refusal(absl::StrCat("it would store results of different sizes, ",
                                 region.outputs[0]->type, " and ", output->type));
    }
  }
  ScalarProgram program;
  ScalarizeElements(region, {program.Variable("i", elements, Varies::kWithExtent)}, program);
  const auto loads = LargeLoads(region, program, elements);
  const int work = CountWork(program).per_row;
  const auto count = static_cast<double>(elements);
  return {LoopSchedule{elements, FindTransposed(program, loads, elements)},
          KernelCost(region, (work + CountRepeatedLoads(program, true)) * count,
                     count / kElementsPerBlock, device),
          work, LoadedBytes(loads)};
}

ReduceMaps RowsOf(const Node& reduction) {
  if (IsReduce(reduction.op)) {
    return SplitAxes(reduction.operands[0]->type.sizes(), reduction.attributes.axes);
  }
  return SplitAxes({reduction.result()->type.elements(), ReductionLength(reduction)}, {1});
}

bool IsStrided(const ScalarProgram& program, const std::vector<const Instruction*>& loads) {
  return std::ranges::any_of(loads, [&](const Instruction* load) {
    const std::optional<Digit> digit = FastestDigit(program, *load);
    return load->per_column && digit && !program[digit->variable].per_column &&
           digit->divisor == 1 &&
           (digit->count != 0 ? digit->count : program[digit->variable].highest + 1) >=
               kMinCoalescedRun;
  });
}

Schedule ScheduleRows(const Region& region, const Node& reduction,
                      const DeviceDescription& device) {
  ScalarProgram program;
  RowSchedule schedule{.maps = RowsOf(reduction), .longest = 1};
  const int64_t rows = schedule.maps.kept.extent();
  const auto one_column = [&](int64_t length) -> std::vector<Column> {
    if (length > RowCapacity(device)) {
      throw Refusal(absl::StrCat("a row of ", length,
                                 " elements does not fit on chip, which holds ",
                                 RowCapacity(device)));
    }
    schedule.longest = std::max(schedule.longest, length);
    return {{program.Variable(absl::StrCat("c", length), length, Varies::kPerColumn)}};
  };
  ScalarizeRow(region,
               {.maps = schedule.maps,
                .row = program.Variable("row", rows, Varies::kWithExtent),
                .columns = one_column},
               program);
  const auto loads = LargeLoads(region, program, CheckedMul(rows, schedule.longest));
  const bool strided = IsStrided(program, loads);
  schedule.strided = strided && schedule.longest <= kStridedRowCapacity;

  const auto convolves = [](const Node* node) { return IsShortDepthwise(*node); };
  // A launch takes longer than loading so few again.
  constexpr int64_t kFewElements = 1 << 14;
  if (schedule.strided && rows * schedule.longest > kFewElements &&
      std::ranges::any_of(region.nodes, convolves)) {
    throw Refusal("its threads would load each tap again, which a convolution alone does not");
  }

  const Work work = CountWork(program);
  const double elements = static_cast<double>(rows) * static_cast<double>(schedule.longest);
  const double threads = std::max(elements / 16, static_cast<double>(rows));
  const double blocks_per_row = schedule.strided ? 1.0 / 32 : device.has_clusters() ? 8 : 1;
  const double blocks =
      std::min(elements / kElementsPerBlock, static_cast<double>(rows) * blocks_per_row);
  Cost cost = KernelCost(
      region,
      (work.per_column + CountRepeatedLoads(program, false)) * elements + work.per_row * threads,
      blocks, device);
  // Each load of a warp then takes 32 transactions.
  if (strided && !schedule.strided) cost.time_us *= 4;
  // A thread waits for such loads one after another. A strided row has 32 threads at most.
  const int64_t passes = std::max<int64_t>(schedule.strided ? CeilDiv(schedule.longest, 32) : 1, 3);
  cost.time_us +=
      static_cast<double>(2 * passes * CountRepeatedLoads(program, false)) / device.clock_mhz;
  return {schedule, cost, work.per_column, LoadedBytes(loads)};
}

Schedule ScheduleProduct(const Region& region, const Node& product, const PassOptions& options) {
  ScalarProgram epilogue;
  const TileSchedule schedule = ScheduleTiles(region, product, options, epilogue);
  const Work work = CountWork(epilogue);
  int64_t per_sum = CeilDiv((work.per_row + work.per_column) * schedule.lanes, schedule.span);
  if (schedule.mix_span > 0)
    per_sum +=
        CountWork(ScalarizeMix(region, schedule)[0].program).per_row / (schedule.mix_span / 4);
  return {schedule, TileCost(region, schedule, per_sum, options.device), static_cast<int>(per_sum)};
}

Schedule ScheduleConv(const Region& region, const Node& conv, const PassOptions& options) {
  ConvSchedule schedule = ScheduleTileConv(region, conv, options);
  const Cost cost = ConvCost(region, schedule, options.device);
  return {std::move(schedule), cost};
}

Decision Attempt(const std::function<Schedule()>& schedule) {
  try {
    return {schedule(), {}};
  } catch (const Refusal& refusal) {
    return {std::nullopt, refusal.what()};
  }
}

}  // namespace

std::string Schedule::emitter() const {
  if (std::holds_alternative<LoopSchedule>(form)) return "loop";
  if (std::holds_alternative<AttentionSchedule>(form)) return "attention";
  if (std::holds_alternative<TileSchedule>(form) || std::holds_alternative<ConvSchedule>(form))
    return "tile";
  return std::holds_alternative<RowSchedule>(form) ? "row" : "library";
}

int64_t RowCapacity(const DeviceDescription& device) {
  return device.has_clusters() ? int64_t{1} << 17 : int64_t{1} << 15;
}

bool UsesLibrary(const Node& node, const PassOptions& options) {
  return SuitsCublasLt(node, options) || SuitsCudnn(node, options);
}

bool IsKeptInFp32(const Region& region, const PassOptions& options) {
  return std::ranges::any_of(region.nodes, [&](const Node* node) {
    return Info(node->op).kind == OpKind::kProduct &&
           options.switches.in_fp32.IncludesAny(node->origins);
  });
}

PassOptions OptionsFor(const Region& region, PassOptions options) {
  if (IsKeptInFp32(region, options)) options.precision = Precision::kModel;
  return options;
}

Estimate EstimateOf(const Region& region, const PassContext& context) {
  const auto estimate = [&]() -> Estimate {
    const auto [schedule, reason] = Classify(region, OptionsFor(region, context.options));
    if (!schedule) return {.refusal = reason};
    return {schedule->emitter(), schedule->cost.time_us,
            std::holds_alternative<ConvCall>(schedule->form)};
  };
  return IsKeptInFp32(region, context.options) ? estimate()
                                               : context.estimates->Find(region, estimate);
}

Decision Classify(const Region& region, const PassOptions& options) {
  if (region.inputs.size() + region.outputs.size() > kMaxArguments) {
    return {std::nullopt, absl::StrCat("a kernel takes at most ", kMaxArguments, " tensors")};
  }
  const Node* longest = nullptr;
  int64_t length = 0;
  for (const Node* node : region.nodes) {
    if (IsAttention(*node)) {
      const AttentionSchedule schedule = ScheduleAttention(region);
      return {Schedule{schedule, AttentionCost(region, schedule, options)}, {}};
    }
    if (IsTileProduct(*node)) {
      return Attempt([&] { return ScheduleProduct(region, *node, options); });
    }
    if (IsTileConv(*node)) return Attempt([&] { return ScheduleConv(region, *node, options); });
    if (SuitsCublasLt(*node, options)) {
      const ProductCall call = DescribeProduct(region, *node, options);
      return {Schedule{call, LibraryCost(region, call.operand_type, call.tf32, options.device)},
              {}};
    }
    if (SuitsCudnn(*node, options)) {
      const ConvCall call = DescribeConv(region, *node, options);
      return {Schedule{call, LibraryCost(region, call.dtype, call.tf32, options.device)}, {}};
    }
    if (const int64_t own = ReductionLength(*node); own > length && !IsShortDepthwise(*node)) {
      longest = node;
      length = own;
    }
  }
  const auto loop = [&] { return ScheduleLoop(region, options.device); };
  if (length <= 1) return Attempt(loop);
  Decision by_rows = Attempt([&] { return ScheduleRows(region, *longest, options.device); });
  if (length > kMaxUnrolledReduction) return by_rows;
  // Short reductions suit the loop emitter, unless it would repeat them for each element of a row.
  Decision by_loop = Attempt(loop);
  if (!by_rows.schedule || !by_loop.schedule) return by_loop.schedule ? by_loop : by_rows;
  const bool repeats = region.outputs[0]->type.elements() > longest->result()->type.elements();
  const bool reads_whole_lines =
      length >= kMinCoalescedRun && !std::get<RowSchedule>(by_rows.schedule->form).strided;
  return repeats || reads_whole_lines ? by_rows : by_loop;
}

}  // namespace opf
