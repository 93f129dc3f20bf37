#include "codegen/matmul/schedule.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "ir/graph/infer.h"
#include "codegen/library/cublaslt.h"
#include "codegen/matmul/sections.h"
#include "codegen/scalar/scalarize.h"
#include "codegen/scalar/strided_operand.h"
#include "codegen/matmul/im2col.h"

namespace opf {
namespace {

// Rows, columns and tiles are counted in 32 bits.
constexpr int64_t kMaxTileExtent = int64_t{1} << 28;

std::optional<TensorMap> MapThrough(const Value* operand, int views) {
  const std::optional<Strides> strides = StridesThrough(operand, views);
  if (!strides || strides->column != 1) return std::nullopt;
  const Ints sizes = operand->type.sizes();
  TensorMap map{.dtype = operand->dtype(),
                .matrices = sizes[0],
                .rows = sizes[1],
                .columns = sizes[2],
                .offset = strides->offset};
  map.pitch = map.rows == 1 ? map.columns : strides->row;
  map.matrix_stride = map.matrices == 1 ? map.columns : strides->matrix;
  const int64_t common = std::gcd(map.offset, std::gcd(map.pitch, map.matrix_stride));
  const bool aligned = common * ByteWidth(map.dtype) % kTileAlignment == 0;
  return aligned && map.pitch > 0 && map.matrix_stride > 0 ? std::optional(map) : std::nullopt;
}

// Each thread stores 16 bytes at once, where the rows allow it.
int64_t ColumnsPerThread(const Region& region, const TileSchedule& schedule) {
  int width = 2;
  for (const Value* output : region.outputs) {
    if (output->type.elements() == schedule.sums->type.elements())
      width = std::max(width, ByteWidth(output->dtype()));
  }
  return std::gcd(schedule.n, 16 / width);
}

// The reduction that closes over a span is shared by its threads.
int64_t SharedLength(const Region& region, int64_t spans, int64_t span) {
  for (const Node* node : region.nodes) {
    if (IsReduce(node->op) && node->result()->type.elements() == spans)
      return ReductionLength(*node);
  }
  return span;
}

void ScalarizeEpilogue(Region region, const TileSchedule& schedule, ScalarProgram& program) {
  const int64_t across = schedule.n / schedule.span;
  const int64_t spans = schedule.batch * schedule.m * across;
  const Index lane = program.Variable("lane", schedule.lanes, Varies::kPerColumn);
  const auto deal = [&](int64_t length) {
    if (length > kMaxSpan || length % schedule.lanes != 0) {
      throw Refusal(absl::StrCat("an epilogue's threads cannot share ", length, " values"));
    }
    const int64_t each = length / schedule.lanes;
    std::vector<Column> columns;
    columns.reserve(each);
    for (int64_t i = 0; i < each; ++i) columns.push_back({lane * each + i});
    return columns;
  };
  const RowShare share{
      .maps = SplitAxes({spans, SharedLength(region, spans, schedule.span)}, {1}),
      .row = program.Variable("row", schedule.batch * schedule.m, Varies::kWithExtent) * across +
             program.Variable("span", across, Varies::kWithinBlock),
      .has_row = program.MaskVariable("in_range", Varies::kWithExtent),
      .leads = program.MaskVariable("(lane == 0)", Varies::kWithinBlock),
      .columns = deal};
  region = region.WithInput(schedule.sums);
  ScalarizeRow(region, share, program);

  for (Scalar scalar = 0, size = program.size(); scalar < size; ++scalar) {
    const Instruction step = program[scalar];
    // Threads beyond the result would check indices that they made up.
    if (step.kind == Instruction::Kind::kCheckedIndex) throw Refusal("an epilogue cannot gather");
    if (step.kind == Instruction::Kind::kLoad && step.number == region.InputIndex(schedule.sums) &&
        !program.IsWithin(step.index + share.row * -schedule.span, schedule.span)) {
      throw Refusal("it reads the product beyond a span");
    }
  }
}

Scalar Held(std::string_view array, int64_t number, ScalarProgram& program) {
  return program.Add({.kind = Instruction::Kind::kVariable,
                      .dtype = DType::kF32,
                      .name = absl::StrCat(array, "[", number, "]")});
}

std::optional<TensorMap> MapResult(const Region& region, const TileSchedule& schedule) {
  const Type& type = region.outputs[0]->type;
  const int64_t columns = type.elements() / (schedule.batch * schedule.m);
  const bool is_gated = 2 * type.elements() == schedule.sums->type.elements() && columns % 8 == 0;
  if (region.outputs.size() != 1 ||
      (type.elements() != schedule.sums->type.elements() && !is_gated) ||
      Widened(type.dtype) != DType::kF32 || columns * ByteWidth(type.dtype) % kTileAlignment != 0) {
    return std::nullopt;
  }
  try {
    ScalarizePair(region, schedule);
  } catch (const Refusal&) {
    return std::nullopt;
  }
  return TensorMap{.argument = static_cast<int>(region.inputs.size()),
                   .dtype = type.dtype,
                   .matrices = schedule.batch,
                   .rows = schedule.m,
                   .columns = columns,
                   .matrix_stride = schedule.m * columns,
                   .pitch = columns,
                   .box_rows = 16};
}

std::optional<int> FindResidual(const Region& region, const TileSchedule& schedule) {
  const Type& result = region.outputs[0]->type;
  for (int input = 0; input < std::ssize(region.inputs); ++input) {
    const Type& type = region.inputs[input]->type;
    const auto is_input = [&](const TensorMap& operand) { return operand.argument == input; };
    if (type.dtype != result.dtype || type.elements() != result.elements() ||
        std::ranges::any_of(schedule.operands, is_input)) {
      continue;
    }
    try {
      ScalarizePair(region, schedule, input);
      return input;
    } catch (const Refusal&) {
      continue;
    }
  }
  return std::nullopt;
}

// Whether the region reads the product only on its way to the sections.
bool LeadsOnlyTo(const Region& region, const Node& node, const Node& sections) {
  const auto leads = [&](const Node* user) {
    return std::ranges::count(region.nodes, user) > 0 && LeadsOnlyTo(region, *user, sections);
  };
  return &node == &sections || std::ranges::all_of(node.result()->users, leads);
}

void FindMix(const Region& region, TileSchedule& schedule) {
  const auto found = std::ranges::find_if(region.nodes, [&](const Node* node) {
    return JoinsSections(*node) && node->result()->shape() == Shape{schedule.m, schedule.n};
  });
  if (found == region.nodes.end() || schedule.batch != 1 ||
      !LeadsOnlyTo(region, *schedule.product->producer, **found)) {
    return;
  }
  schedule.sums = (*found)->result();
  const int64_t most = schedule.product->producer->operands.size() == 4 ? kMaxSpan : kMaxMixSpan;
  for (schedule.mix_span = 16; schedule.mix_span <= most; schedule.mix_span *= 2) {
    try {
      ScalarizeMix(region, schedule);
      return;
    } catch (const Refusal&) {
      continue;
    }
  }
  throw Refusal(absl::StrCat("a product mixes only aligned runs of 16, 32, ... or ", most,
                             " columns, and those within a thread"));
}

constexpr int kMostStepsFromConstants = 12;

bool IsMadeOfConstants(const Value* value, int steps) {
  const auto is_made = [&](const Value* operand) { return IsMadeOfConstants(operand, steps - 1); };
  return value->constant() != nullptr || (steps > 0 && value->producer->op != Op::kInput &&
                                          std::ranges::all_of(value->producer->operands, is_made));
}

// Tiles start beside the kernel before them, and fetch their weights meanwhile.
bool IsInNetwork(const Node& matmul) {
  const Value* input = matmul.operands[0];
  while (IsView(input->producer->op) || input->producer->op == Op::kConvert)
    input = input->producer->operands[0];
  return IsMadeOfConstants(matmul.operands[1], kMostStepsFromConstants) &&
         (input->producer->op != Op::kInput || matmul.operands[0]->users.size() > 1 ||
          std::ranges::any_of(matmul.result()->users, IsView, &Node::op));
}

bool PaysToSplit(const Node& matmul, const PassOptions& options) {
  // Inside a network cuBLASLt's fp32 kernels seldom have a shape that suits them, and they neither
  // start early nor take an epilogue. Alone, they have less of a pipeline to fill.
  constexpr double kExtraUs = 3.5;
  if (!IsMadeOfConstants(matmul.operands[1], kMostStepsFromConstants)) return false;
  if (Product(BatchOf(matmul.operands[1]->shape())) != 1) return false;
  const ProductShape shape = MeasureProduct(matmul);
  const ProductProblem problem{(Product(shape.batch) * shape.m).constant(), shape.n.constant(),
                               shape.k.constant()};
  // Reading the weights binds such a product, and the library reads the fewest bytes.
  if (problem.m <= 16 && matmul.operands[1]->type.bytes() > 1 << 20) return false;
  const double plain_us = PredictPlainUs(problem, options.device);
  const double split_us =
      PredictProduct(problem, ChooseForm(problem, DType::kF32, options), options.device).us;
  return IsInNetwork(matmul) ? split_us < 2 * plain_us + 2 * kExtraUs
                             : split_us + kExtraUs < 0.8 * plain_us;
}

// Whether the library would leave elementwise work to a kernel of its own.
bool HasLongEpilogue(const Node& matmul) {
  const Node* last = &matmul;
  const auto next = [&] { return last->result()->users[0]; };
  if (last->result()->users.size() == 1 && IsLibraryActivation(*next())) last = next();
  return std::ranges::all_of(last->result()->users, [](const Node* user) {
    return IsElementwise(user->op) || user->op == Op::kSlice;
  });
}

bool AreTilesFaster(const Node& matmul, const PassOptions& options) {
  // Elsewhere, tensor cores with fp32 sums are less than three times as fast, and tiles are
  // untuned.
  if (options.device.capability != 90) return false;
  const bool splits =
      matmul.operands[0]->dtype() == DType::kF32 && options.precision == Precision::kModel;
  if (ReadsWindows(matmul.operands[0], options)) return true;
  return splits ? PaysToSplit(matmul, options) : HasLongEpilogue(matmul) || IsInNetwork(matmul);
}

}  // namespace

bool WantsTiles(const Node& matmul, const PassOptions& options) {
  if (matmul.op != Op::kMatMul || matmul.result()->type.elements() == 0 ||
      !options.PicksTiles(matmul, AreTilesFaster(matmul, options))) {
    return false;
  }
  const ProductShape shape = MeasureProduct(matmul);
  const DType dtype = matmul.operands[0]->dtype();
  const bool splits = !options.strict && (shape.m != 1 || options.uses_wgmma());
  if (dtype == DType::kF32 ? options.precision != Precision::kTf32 && !splits : !IsHalf(dtype)) {
    return false;
  }
  // Less would leave most of each instruction idle.
  return shape.k.constant() >= 16 && shape.n.constant() >= 8 &&
         Product(shape.batch).constant() * std::max(shape.m.constant(), shape.n.constant()) <=
             kMaxTileExtent &&
         shape.k.constant() <= kMaxTileExtent;
}

ProductForm ChooseForm(const ProductProblem& problem, DType operands, const PassOptions& options) {
  using enum ProductForm;
  if (!options.Splits(operands)) return IsHalf(operands) ? k16Bit : kTf32;
  if (!options.uses_wgmma() || problem.k > kLongestTf32Parts) return kHalves;
  if (options.fp32_parts != Fp32Parts::kAuto)
    return options.fp32_parts == Fp32Parts::kTf32 ? kTf32Parts : kHalves;
  const auto us = [&](ProductForm form) {
    return PredictProduct(problem, form, options.device).us;
  };
  return us(kTf32Parts) <= us(kHalves) ? kTf32Parts : kHalves;
}

bool IsTileProduct(const Node& node) {
  return node.op == Op::kSplitMatMul ||
         (node.op == Op::kMatMul && node.attributes.text == kOnTiles);
}

bool ReadsWindows(const Value* a, const PassOptions& options) {
  return options.uses_wgmma() && AsWindowMatrix(a);
}

int TileReadableViews(const Node& product, int operand, const PassOptions& options) {
  if (operand == 0 && !SplitsIntoHalves(product) && ReadsWindows(product.operands[0], options))
    return AsWindowMatrix(product.operands[0]).value().nodes;
  if (operand >= (SplitsIntoHalves(product) ? 4 : 3)) return 0;
  return MostReadableViews(product.operands[operand], [&](int views) {
    return MapThrough(product.operands[operand], views).has_value();
  });
}

ScalarProgram ScalarizePair(const Region& region, const TileSchedule& schedule,
                            std::optional<int> staged_input) {
  ScalarProgram program;
  const Value* result = region.outputs[0];
  const int64_t columns = result->type.elements() / (schedule.batch * schedule.m);
  const Index row = program.Variable("row", schedule.batch * schedule.m, Varies::kWithExtent);
  Index column = program.Variable("pair", columns / 2, Varies::kWithinBlock) * 2;
  Index own = row * schedule.n + column;
  if (columns < schedule.n) {
    const Index run = program.Variable("(pair >> 2)", columns / 8, Varies::kWithinBlock) * 8;
    column = run + program.Variable("(pair & 3)", 4, Varies::kWithinBlock) * 2;
    own = row * schedule.n + column + run;
  }
  const Index first = row * columns + column;
  const auto read = [&](const Index& position) {
    const Index further = position + own * -1;
    const int64_t at = further.constant;
    if (!further.terms.empty() || at < 0 || at % 8 > 1 || at / 8 >= schedule.n / columns)
      throw Refusal("it reads another thread's sums");
    return Held("own", at / 8 * 4 + at % 8, program);
  };
  OnChip on_chip{schedule.sums, read};
  if (staged_input) on_chip.staged = region.inputs[*staged_input];
  on_chip.read_staged = [&](const Index& position) {
    if (position != first && position != first + 1) throw Refusal("it reads beyond its pair");
    return Held("staged", position == first ? 0 : 1, program);
  };
  program.HandOver(
      "give", result->dtype(),
      ScalarizeValues(region, {{result, first}, {result, first + 1}}, program, on_chip));
  return program;
}

std::vector<SectionMix> ScalarizeMix(const Region& region, const TileSchedule& schedule) {
  std::vector<SectionMix> mixes;
  const int64_t span = schedule.mix_span;
  int64_t first = 0;
  for (const Value* section : schedule.sums->producer->operands) {
    const int64_t width = section->shape()[1].constant();
    if (width % span != 0) throw Refusal("a run lies in two sections");
    ScalarProgram& program = mixes.emplace_back(SectionMix{first / span}).program;
    const Index row = program.Variable(
        "row", schedule.m, schedule.m == 1 ? Varies::kWithinBlock : Varies::kWithExtent);
    const Index column = program.Variable("run", width / span, Varies::kWithinBlock) * span +
                         program.Variable("quad", 4, Varies::kWithinBlock) * 2;
    std::vector<Element> elements;
    std::vector<Index> held;
    for (int64_t i = 0; i < span / 4; ++i) {
      elements.push_back({section, row * width + column + (i / 2 * 8 + i % 2)});
      held.push_back(row * schedule.n + column + (first + i / 2 * 8 + i % 2));
    }
    const auto read = [&](const Index& position) {
      const auto found = std::ranges::find(held, position);
      if (found == held.end()) throw Refusal("it reads another thread's sums");
      return Held("own", found - held.begin(), program);
    };
    program.HandOver("give", section->dtype(),
                     ScalarizeValues(region, elements, program, {schedule.product, read}));
    first += width;
  }
  return mixes;
}

TileSchedule ScheduleTiles(const Region& region, const Node& product, const PassOptions& options,
                           ScalarProgram& epilogue) {
  const Ints sizes = product.result()->type.sizes();
  TileSchedule schedule{product.result(), product.result(), sizes[0], sizes[1], sizes[2]};
  FindMix(region, schedule);
  const bool is_split = SplitsIntoHalves(product);
  for (const int64_t operand :
       is_split ? Ints{2, 3, 0, 1} : Range(0, std::min<int64_t>(std::ssize(product.operands), 3))) {
    const auto [argument, views] = FindStored(region, product.operands[operand]);
    const Value* value = product.operands[operand];
    if (operand == 0 && !is_split && ReadsWindows(value, options)) {
      schedule.operands.push_back({.dtype = value->dtype(),
                                   .matrices = schedule.batch,
                                   .rows = schedule.m,
                                   .columns = value->shape()[2].constant(),
                                   .windows = AsWindowMatrix(value).value().windows});
    } else {
      schedule.operands.push_back(MapThrough(value, views).value());
    }
    schedule.operands.back().argument = argument;
  }
  if (is_split) {
    schedule.units = {region.InputIndex(product.operands[4]),
                      region.InputIndex(product.operands[5])};
  }
  if (schedule.has_parts()) schedule.range = region.InputIndex(product.operands[3]);
  const int64_t per_thread = ColumnsPerThread(region, schedule);
  for (int64_t span = per_thread; span <= kMaxSpan && schedule.n % span == 0; span *= 2) {
    schedule.span = span;
    schedule.lanes = span / per_thread;
    try {
      ScalarizeEpilogue(region, schedule, epilogue);
      schedule.result = MapResult(region, schedule);
      if (schedule.result) schedule.residual = FindResidual(region, schedule);
      return schedule;
    } catch (const Refusal&) {
      epilogue = {};
    }
  }
  throw Refusal(
      absl::StrCat("a product's epilogue cannot gather, and combines only aligned runs of "
                   "2, 4, ... or ",
                   kMaxSpan, " columns"));
}

}  // namespace opf
