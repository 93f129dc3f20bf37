#include "codegen/matmul/schedule.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/epilogue.h"
#include "codegen/matmul/im2col.h"
#include "codegen/matmul/packed_tilings.h"
#include "codegen/matmul/prologue.h"
#include "codegen/matmul/tilings.h"
#include "codegen/scalar/roofline.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// Each thread stores 16 bytes at once, where the rows allow it.
int64_t ColumnsPerThread(const GemmSchedule& schedule) {
  int width = 2;
  for (const Value* output : schedule.region.outputs) {
    if (output->type.elements() == schedule.sums->type.elements())
      width = std::max(width, ByteWidth(output->dtype()));
  }
  return std::gcd(schedule.problem.n, 16 / width);
}

std::vector<TensorMap> MapResults(const GemmSchedule& schedule) {
  const Region& region = schedule.region;
  const Type& type = region.outputs[0]->type;
  const int64_t columns = type.elements() / (schedule.problem.batch * schedule.problem.m);
  const bool is_gated = 2 * type.elements() == schedule.sums->type.elements() && columns % 8 == 0;
  const bool is_boxed =
      Widened(type.dtype) == DType::kF32 || IsByte(type.dtype) || type.dtype == DType::kI32;
  const auto is_alike = [&](const Value* output) {
    return output->dtype() == type.dtype && output->type.elements() == type.elements();
  };
  if (region.outputs.size() > 2 || !std::ranges::all_of(region.outputs, is_alike) ||
      (type.elements() != schedule.sums->type.elements() && !is_gated) || !is_boxed ||
      columns * ByteWidth(type.dtype) % kTileAlignment != 0 || ScalarizePair(schedule).refusal()) {
    return {};
  }
  std::vector<TensorMap> maps;
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    const std::optional<int64_t> pitch = PitchOfRows(region.spacings, i, columns);
    if (!pitch) return {};
    maps.push_back({.argument = static_cast<int>(region.inputs.size() + i),
                    .dtype = type.dtype,
                    .matrices = schedule.problem.batch,
                    .rows = schedule.problem.m,
                    .columns = columns,
                    .matrix_stride = schedule.problem.m * *pitch,
                    .pitch = *pitch,
                    .box_rows = 16});
  }
  return maps;
}

std::optional<int> FindResidual(const GemmSchedule& schedule) {
  const Region& region = schedule.region;
  const Type& result = region.outputs[0]->type;
  for (int input = 0; input < std::ssize(region.inputs); ++input) {
    const Type& type = region.inputs[input]->type;
    const bool is_alike =
        type.dtype == result.dtype || (IsByte(type.dtype) && IsByte(result.dtype));
    if (is_alike && type.elements() == result.elements() &&
        PitchOfRows(region.input_spacings, input, schedule.results[0].columns) &&
        (!schedule.operands.residual_of_a || schedule.operands.residual_of_a->argument != input) &&
        std::ranges::count(schedule.operands.maps, input, &TensorMap::argument) == 0 &&
        !ScalarizePair(schedule, input).refusal()) {
      return input;
    }
  }
  return std::nullopt;
}

// Whether the region reads the GEMM only on its way to the sections.
bool LeadsOnlyTo(const Region& region, const Node& node, const Node& sections) {
  const auto leads = [&](const Node* user) {
    return std::ranges::count(region.nodes, user) > 0 && LeadsOnlyTo(region, *user, sections);
  };
  return &node == &sections || std::ranges::all_of(node.result()->users, leads);
}

std::optional<Refusal> FindTransform(GemmSchedule& schedule) {
  const Region& region = schedule.region;
  const GemmProblem& problem = schedule.problem;
  const auto found = std::ranges::find_if(region.nodes, [&](const Node* node) {
    return node->role == Role::kColumnSections &&
           node->result()->shape() == Shape{problem.m, problem.n};
  });
  if (found == region.nodes.end() || problem.batch != 1 || problem.form == GemmForm::kInt8 ||
      !LeadsOnlyTo(region, *schedule.accumulators->producer, **found)) {
    return std::nullopt;
  }
  schedule.sums = (*found)->result();
  const int64_t most = problem.form == GemmForm::kSplitTf32 ? kMaxSubtile : kMaxTransformWidth;
  const auto is_refused = [](const FragmentTransform& transform) {
    return transform.program.refusal().has_value();
  };
  for (schedule.transform_width = 16; schedule.transform_width <= most;
       schedule.transform_width *= 2) {
    if (std::ranges::none_of(ScalarizeTransforms(schedule), is_refused)) return std::nullopt;
  }
  return GemmEpilogueRefusal(
      absl::StrCat("a GEMM's epilogue rearranges only aligned runs of 16, 32, ... or ", most,
                   " columns, and those within a thread"));
}

// Takes the narrowest that will do.
std::optional<Refusal> FindSubtile(GemmSchedule& schedule) {
  const int64_t per_thread = ColumnsPerThread(schedule);
  for (int64_t subtile = per_thread; subtile <= kMaxSubtile && schedule.problem.n % subtile == 0;
       subtile *= 2) {
    schedule.subtile = subtile;
    schedule.lanes = subtile / per_thread;
    schedule.epilogue = ScalarizeSubtiles(schedule);
    if (!schedule.epilogue.refusal()) return std::nullopt;
  }
  return GemmEpilogueRefusal(
      absl::StrCat("a GEMM's epilogue gathers only from and by other values, and combines only "
                   "aligned runs of 2, 4, ... or ",
                   kMaxSubtile, " columns"));
}

// The kernel can bound its one result, since it sees each element that it stores.
bool TakeOutBound(GemmSchedule& schedule) {
  Region& region = schedule.region;
  const auto is_bound = [](const Node* node) { return IsBound(node->op); };
  if (const Node* last = region.nodes.back();
      is_bound(last) && region.outputs.size() == 2 && region.outputs[0] == last->operands[0]) {
    schedule.bound = last->op;
    region.nodes.pop_back();
    region.outputs.pop_back();
  }
  return std::ranges::none_of(region.nodes, is_bound);
}

// The main loop stores those of its own A, and only later kernels can read them.
bool TakeOutStatistics(GemmSchedule& schedule) {
  const Node* statistics = schedule.operands.statistics;
  if (statistics == nullptr) return true;
  Region& region = schedule.region;
  std::erase(region.nodes, statistics);
  schedule.stores_statistics = std::erase(region.outputs, statistics->result()) > 0;
  schedule.problem.has_run_sums = schedule.operands.run_sums.has_value();
  if (schedule.operands.inner == nullptr)
    schedule.problem.moments = statistics->norm().centers ? 2 : 1;
  return (!schedule.stores_statistics ||
          (schedule.operands.inner == nullptr && !IsBound(region.nodes.back()->op))) &&
         std::ranges::none_of(statistics->result()->users, [&](const Node* user) {
           return user->op != Op::kNormedGemm && std::ranges::count(region.nodes, user) > 0;
         });
}

// An epilogue in boxes adds up the runs of its one result in its registers.
bool TakeOutRunSums(GemmSchedule& schedule) {
  Region& region = schedule.region;
  const Value* result = region.outputs[0];
  const Node* sum = region.outputs.back()->producer;
  if (region.outputs.size() != 2 || sum->role != Role::kRunSums || schedule.stores_statistics ||
      result->type.elements() != schedule.sums->type.elements())
    return false;
  const Ints sizes = sum->operands[0]->type.sizes();
  if (sizes[1] * sizes[3] != schedule.problem.n) return false;
  // One Transpose puts the runs in front. A second would make other rows of the result.
  const Node* transpose = nullptr;
  const Walked squared = WalkProducers(sum->operands[0], INT32_MAX, [&](const Node& node) {
    if (node.result() == result) return Visit::kFound;
    if (node.op == Op::kTranspose && transpose == nullptr) transpose = &node;
    return FollowIf(node.result() == sum->operands[0] || node.op == Op::kReshape ||
                    &node == transpose || node.op == Op::kConvert);
  });
  region.outputs.pop_back();
  std::erase(region.nodes, sum);
  schedule.problem.left_moments = static_cast<int>(sizes[0]);
  schedule.problem.left_run = sizes[3];
  return squared.found != nullptr;
}

GemmForm FormOf(const Node& gemm) {
  if (gemm.op == Op::kPackedMatMul)
    return CodeBits(gemm.operands[1], gemm.operands[0]->shape().back()) == 4 ? GemmForm::kPacked4
                                                                             : GemmForm::kPacked8;
  if (gemm.op == Op::kSplitFp16Gemm) return GemmForm::kSplitFp16;
  if (gemm.op == Op::kSplitTf32Gemm) return GemmForm::kSplitTf32;
  if (HasByteOperands(gemm)) return gemm.matmul().e4m3 ? GemmForm::kFp8 : GemmForm::kInt8;
  return IsHalf(gemm.operands[0]->dtype()) ? GemmForm::k16Bit : GemmForm::kTf32;
}

void DescribeEpilogue(GemmSchedule& schedule) {
  GemmProblem& problem = schedule.problem;
  const Work work = CountWork(schedule.epilogue);
  int64_t instructions =
      CeilDiv((work.per_row + work.per_column) * schedule.lanes, schedule.subtile);
  if (schedule.transform_width > 0)
    instructions += CountWork(ScalarizeTransforms(schedule)[0].program).per_row /
                    (schedule.transform_width / 4);
  problem.instructions =
      static_cast<int>(instructions) + (schedule.bound ? 1 : 0) + problem.left_moments;
  problem.column_grain =
      std::lcm(std::max(schedule.subtile, schedule.transform_width), problem.left_run);
  if (schedule.results.empty()) return;
  const TensorMap& result = schedule.results[0];
  problem.result_width = ByteWidth(result.dtype);
  problem.has_sector_rows = result.pitch * problem.result_width % (2 * kTileAlignment) == 0;
  problem.accumulators_per_result = problem.n / result.columns;
  problem.has_residual = schedule.residual.has_value();
}

Cost GemmCost(const GemmSchedule& schedule, const PassOptions& options) {
  const DeviceDescription& device = options.device;
  const GemmProblem& problem = schedule.problem;
  Region with_a = schedule.region;
  if (schedule.operands.stored_a)
    with_a.outputs.push_back(schedule.accumulators->producer->operands[0]);
  Cost cost = Traffic(with_a, PeakFlopsPerUs(problem.form, device), device);
  cost.arithmetic_us =
      std::max(cost.arithmetic_us,
               static_cast<double>(problem.instructions * schedule.sums->type.elements()) /
                   device.instructions_per_us());
  if (problem.is_packed()) {
    cost.time_us = device.rates().launch_us +
                   std::max(cost.time_us, ChoosePackedTilings(problem, device).front().time_us);
    return cost;
  }
  cost.time_us = device.rates().launch_us + PredictGemmUs(problem, cost.time_us, options) +
                 (schedule.bound ? device.rates().gemm.extra_kernel_us : 0);
  return cost;
}

OrRefusal<GemmSchedule> WithEpilogue(GemmSchedule schedule, const PassOptions& options) {
  if (std::optional<Refusal> refusal = FindTransform(schedule)) return *refusal;
  if (std::optional<Refusal> refusal = FindSubtile(schedule)) return *refusal;
  if (!schedule.problem.is_packed()) schedule.results = MapResults(schedule);
  if (schedule.results.size() == 1) schedule.residual = FindResidual(schedule);
  DescribeEpilogue(schedule);
  if (!schedule.problem.AllowsWidth(schedule.problem.column_grain))
    return GemmEpilogueRefusal("a tile has the columns of one group or phase only");
  schedule.cost = GemmCost(schedule, options);
  return schedule;
}

std::optional<Refusal> AddPrologue(const Region& region, const Node& gemm, GemmSchedule& schedule) {
  const GemmOperands& operands = schedule.operands;
  const ScalarProgram prologue = ScalarizePrologue(region, gemm, operands);
  if (prologue.refusal()) return prologue.refusal();
  schedule.problem.prologue_instructions = std::max(CountRoundedWork(prologue) / 2, 1);
  if (operands.inner != nullptr) schedule.problem.inner_depth = ReductionLength(*operands.inner);
  schedule.problem.chain_trips = (operands.residual_of_a ? 1 : 0) + (operands.stored_a ? 1 : 0);
  if (!operands.stored_a) return std::nullopt;
  if (std::ranges::any_of(region.nodes, IsBound, &Node::op) || region.outputs.size() > 2)
    return GemmReadsFromMemory();
  schedule.region.outputs.pop_back();
  return std::nullopt;
}

}  // namespace

OrRefusal<GemmSchedule> ScheduleGemm(const Region& region, const Node& gemm,
                                     const PassOptions& options) {
  std::optional<GemmOperands> operands = MapOperands(region, gemm, options);
  if (!operands) return GemmReadsFromMemory();
  const auto is_another = [&](const Node* node) {
    return Info(node->op).kind == OpKind::kContraction && !IsConv(node->op) && node != &gemm &&
           node != operands->inner;
  };
  if (std::ranges::any_of(region.nodes, is_another))
    return GemmEpilogueRefusal("a GEMM's epilogue has too few threads for another matmul");
  const Ints sizes = gemm.result()->type.sizes();
  GemmSchedule schedule{.problem = {.form = FormOf(gemm),
                                    .batch = sizes[0],
                                    .m = sizes[1],
                                    .n = sizes[2],
                                    .k = ReductionLength(gemm),
                                    .has_one_b = operands->maps[1].matrices == 1},
                        .region = region,
                        .accumulators = gemm.result(),
                        .sums = gemm.result(),
                        .operands = std::move(*operands)};
  if (schedule.operands.is_a_computed) {
    if (std::optional<Refusal> refusal = AddPrologue(region, gemm, schedule)) return *refusal;
  }
  if (const TensorMap& a = schedule.operands.maps[0]; a.windows && a.matrices == 1)
    schedule.problem.patches = PatchesOf(*a.windows, schedule.problem.form);
  if (const attr::Parts* parts = schedule.operands.parts)
    schedule.problem.part_columns = schedule.problem.n / parts->count;
  if (!TakeOutStatistics(schedule))
    return GemmEpilogueRefusal("only later kernels can read the statistics of a GEMM's rows");
  if (!TakeOutBound(schedule) || (schedule.bound && schedule.problem.is_packed()))
    return GemmEpilogueRefusal("a GEMM bounds only its one result");
  if (GemmSchedule boxed = schedule; options.uses_wgmma() && TakeOutRunSums(boxed)) {
    OrRefusal<GemmSchedule> whole = WithEpilogue(std::move(boxed), options);
    if (whole && !whole->results.empty() && !ChooseGemmTilings(whole->problem, options).empty())
      return whole;
  }
  return WithEpilogue(std::move(schedule), options);
}

Refusal GemmReadsFromMemory() {
  return {Refusal::Kind::kOperand, "a GEMM reads its operands from memory",
          "only views can move into an operand, and on Hopper elementwise work into a 16-bit A"};
}

Refusal GemmEpilogueRefusal(std::string reason) {
  return {Refusal::Kind::kEpilogue, std::move(reason),
          absl::StrCat("an epilogue takes elementwise work, and reductions over at most ",
                       kMaxSubtile, " neighbouring columns")};
}

}  // namespace opf
