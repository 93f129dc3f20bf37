#include "codegen/depthwise/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "codegen/matmul/im2col.h"
#include "codegen/scalar/roofline.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// A thread holds its share of a pixel, and all taps, in registers.
constexpr int64_t kMostDepth = 256;
constexpr int64_t kMostTaps = 32;
// Pixels are counted in 32 bits.
constexpr int64_t kMostPixels = int64_t{1} << 28;

bool SuitsEpilogue(const Node& depthwise, int64_t depth) {
  constexpr int64_t kMostStep = 64;
  const ConvShape conv = ConvShape::Of(depthwise);
  const auto is_short = [](int64_t step) { return std::abs(step) <= kMostStep; };
  return IsHalf(depthwise.operands[0]->dtype()) && depth <= kMostDepth && conv.groups % 2 == 0 &&
         conv.output_channels() == 1 && conv.kernel.size() <= 2 &&
         Product(conv.kernel) <= kMostTaps && conv.batch * Product(conv.wide) <= kMostPixels &&
         std::ranges::all_of(conv.strides, is_short) && std::ranges::all_of(conv.pads, is_short) &&
         std::ranges::all_of(conv.dilations, is_short);
}

// The places of a thread's two channels at one pixel, in either order of an image's axes.
struct PairPlaces {
  PairPlaces(const ConvShape& conv, const Ints& sizes, ScalarProgram& program) {
    // Views drop an axis of one element, so a lone image must be no variable.
    const Index image = program.Variable(
        "image", conv.batch, conv.batch == 1 ? Varies::kWithinBlock : Varies::kWithExtent);
    const Index pixel = program.Variable("y", sizes[0], Varies::kWithinBlock) * sizes[1] +
                        program.Variable("x", sizes[1], Varies::kWithinBlock);
    const Index first = program.Variable("pair", conv.groups / 2, Varies::kWithinBlock) * 2;
    for (const int half : {0, 1}) {
      channels_first[half] = (image * conv.groups + first + half) * Product(sizes) + pixel;
      channels_last[half] = (image * Product(sizes) + pixel) * conv.groups + first + half;
    }
  }

  std::array<Index, 2> channels_first, channels_last;
};

auto PairReader(const std::array<Index, 2>& places, ScalarProgram& program) {
  return [&](const Index& position) {
    const std::optional<Scalar> sum = ReadPair(places, position, DType::kF32, program);
    return sum ? *sum
               : program.Refuse(Refusal::Kind::kOtherThread, "it reads another thread's sums");
  };
}

ScalarProgram ScalarizeTaps(const Region& region, const Node& depthwise, const ConvShape& conv) {
  ScalarProgram program;
  const int64_t taps = Product(conv.kernel);
  const Index first = program.Variable("pair", conv.groups / 2, Varies::kWithinBlock) * 2;
  std::vector<Element> elements;
  elements.reserve(2 * taps);
  for (int64_t i = 0; i < 2 * taps; ++i)
    elements.push_back({depthwise.operands[1], (first + i % 2) * taps + i / 2});
  program.HandOver("give", depthwise.operands[1]->dtype(),
                   ScalarizeValues(region, elements, program));
  return program;
}

ScalarProgram ScalarizeActivation(const Region& region, const Node& gemm, const Node& depthwise,
                                  const ConvShape& conv) {
  ScalarProgram program;
  const PairPlaces at(conv, conv.wide, program);
  const Value* image = depthwise.operands[0];
  program.HandOver(
      "give", image->dtype(),
      ScalarizeValues(region, {{image, at.channels_first[0]}, {image, at.channels_first[1]}},
                      program, {gemm.result(), PairReader(at.channels_last, program)}));
  return program;
}

ScalarProgram ScalarizeFinish(const Region& region, const Node& gemm, const Node& depthwise,
                              const ConvShape& conv) {
  ScalarProgram program;
  const PairPlaces at(conv, conv.narrow, program);
  OnChip on_chip{depthwise.result(), PairReader(at.channels_first, program)};
  on_chip.staged = {gemm.result()};
  on_chip.read_staged = [&](size_t /*which*/, const Index& /*position*/) {
    return program.Refuse(Refusal::Kind::kEpilogue,
                          "only the depthwise convolution can read the GEMM's result");
  };
  std::vector<Element> elements;
  for (const Value* output : region.outputs) {
    if (output->type.elements() != depthwise.result()->type.elements()) {
      program.Refuse(Refusal::Kind::kShapes, "it would store results of different sizes");
      return program;
    }
    for (const Index& position : at.channels_last) elements.push_back({output, position});
  }
  const std::vector<Scalar> values = ScalarizeValues(region, elements, program, on_chip);
  for (size_t i = 0; i < elements.size(); ++i) {
    program.Store(i / 2, elements[i].value->dtype(), values[i],
                  StoredAt(region, i / 2, elements[i].position, program));
  }
  return program;
}

bool IsPlain(const Node& gemm, const GemmOperands& operands) {
  return gemm.op == Op::kGemm && !operands.is_a_computed && !operands.maps[0].windows &&
         !operands.matrices_of_b && gemm.result()->shape()[0] == 1;
}

}  // namespace

bool FeedsDepthwise(const Node& pointwise, const PassOptions& options) {
  constexpr int kMostSteps = 12;
  const int64_t depth = ConvShape::Of(pointwise).input_channels();
  const Walked readers = WalkUsers(pointwise.result(), kMostSteps, [&](const Node& node) {
    if (IsShortDepthwise(node) && SuitsEpilogue(node, depth)) return Visit::kStop;
    return IsElementwise(node.op) ? Visit::kFollow : Visit::kFound;
  });
  return options.fuse && depth >= 16 && depth % 8 == 0 && readers.found_none();
}

bool HasDepthwise(const Region& region) {
  return std::ranges::any_of(region.nodes,
                             [](const Node* node) { return IsShortDepthwise(*node); });
}

OrRefusal<DepthwiseSchedule> ScheduleDepthwise(const Region& region, const Node& gemm,
                                               const PassOptions& options) {
  std::vector<const Node*> others = region.nodes;
  std::erase_if(others,
                [&](const Node* node) { return node == &gemm || ReductionLength(*node) == 0; });
  const std::optional<GemmOperands> operands = MapOperands(region, gemm, options);
  const int64_t depth = ReductionLength(gemm);
  if (others.size() != 1 || !operands || !IsPlain(gemm, *operands) ||
      !SuitsEpilogue(*others[0], depth) ||
      gemm.operands[0]->dtype() != others[0]->operands[0]->dtype() ||
      gemm.result()->shape()[2] != others[0]->operands[0]->shape()[1] ||
      gemm.result()->type.elements() != others[0]->operands[0]->type.elements()) {
    return Refusal{
        Refusal::Kind::kEpilogue, "the depthwise convolution does not fit the GEMM",
        absl::StrCat("one with up to ", kMostTaps, " taps can follow a 16-bit pointwise ",
                     "convolution of up to ", kMostDepth, " stored channels")};
  }
  const Node& depthwise = *others[0];
  const ConvShape conv = AsPlanar(depthwise);
  DepthwiseSchedule schedule{.sums = gemm.result(),
                             .operands = operands->maps,
                             .taps = ScalarizeTaps(region, depthwise, conv),
                             .activate = ScalarizeActivation(region, gemm, depthwise, conv),
                             .finish = ScalarizeFinish(region, gemm, depthwise, conv)};
  for (const ScalarProgram* program : {&schedule.taps, &schedule.activate, &schedule.finish}) {
    if (program->refusal()) return *program->refusal();
  }
  const DeviceDescription& device = options.device;
  // A program has two elements, and about a quarter of it is the same for all of a thread's.
  const auto per_element = [](const ScalarProgram& program) {
    return CountRoundedWork(program) * 3 / 8;
  };
  schedule.problem = {conv, depth, per_element(schedule.activate), per_element(schedule.finish)};
  schedule.tilings = ChooseDepthwiseTilings(schedule.problem, device);
  if (schedule.tilings.empty())
    return Refusal{Refusal::Kind::kTooLarge, "no tile holds a window of the depthwise convolution"};
  Cost& cost = schedule.cost =
      Traffic(region, device.matmul_flops_per_us(gemm.operands[0]->dtype(), true), device);
  cost.time_us = device.rates().launch_us + std::max(cost.time_us, schedule.tilings[0].time_us);
  return schedule;
}

}  // namespace opf
