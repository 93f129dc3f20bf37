#include "codegen/conv/schedule.h"

#include <algorithm>

namespace opf {
namespace {

// Beyond these, no tile would fit, and looking for one would take long.
constexpr int64_t kMostTaps = 1024;
constexpr int64_t kMostPhases = 64;
constexpr int64_t kMostWeightsInRow = int64_t{1} << 20;
constexpr int64_t kMostExtent = int64_t{1} << 28;
constexpr int64_t kMostConvBlocks = int64_t{1} << 30;

// Looks at the first load behind the first two channels of the image.
void DescribeLoads(const Region& region, const Value* image, ConvProblem& problem) {
  const auto& [depth, height, width] = problem.layout.axes;
  ScalarProgram program;
  const int64_t plane = depth.input * height.input * width.input;
  const int64_t channels = image->shape()[1].constant();
  const Index channel = program.Variable("c", channels, Varies::kWithinBlock);
  const Index place = program.Variable("place", plane, Varies::kWithinBlock);
  ScalarizeValues(region, {{image, channel * plane + place}}, program);
  int64_t largest = 0;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind != Instruction::Kind::kLoad ||
        region.inputs[load.number]->type.elements() <= largest)
      continue;
    largest = region.inputs[load.number]->type.elements();
    problem.image_input = largest == image->type.elements() ? static_cast<int>(load.number) : -1;
    problem.loaded_bytes = ByteWidth(load.dtype);
    problem.loads_channels_last =
        channels > 1 && std::ranges::count(load.index.terms, channel.terms[0]) > 0;
  }
}

}  // namespace

std::optional<DType> TileOperandsOf(const Node& conv, const PassOptions& options) {
  const DType dtype = options.Narrowed(conv.operands[0]->dtype());
  const ConvShape shape = ConvShape::Of(conv);
  const int64_t taps = Product(shape.kernel);
  // A depthwise convolution has no sums over channels for tensor cores to do.
  if (!options.PicksTiles(conv, options.device.capability == 90) || Widened(dtype) != DType::kF32 ||
      shape.kernel.size() > 3 || shape.flops() == 0 || conv.operands[0]->type.elements() == 0 ||
      conv.result()->type.elements() == 0 || (shape.input_channels() == 1 && shape.groups > 1) ||
      taps > kMostTaps || taps * shape.input_channels() > kMostWeightsInRow ||
      (shape.transposed && Product(shape.strides) > kMostPhases) ||
      std::max(std::ranges::max(shape.wide), std::ranges::max(shape.pads)) > kMostExtent ||
      std::max(std::ranges::max(shape.strides), std::ranges::max(shape.dilations)) > kMostTaps) {
    return std::nullopt;
  }
  ConvProblem problem{PatchLayout::Of(shape, dtype, options)};
  if (problem.layout.is_split && options.strict) return std::nullopt;
  // It must fit alone, in either layout.
  problem.epilogue = ConvEpilogue::Of({{&conv}, {}, {conv.result()}}, conv, problem.layout);
  for (const bool channels_last : {false, true}) {
    problem.loads_channels_last = problem.epilogue.stores_channels_last = channels_last;
    const std::vector<ConvTiling> tilings = ChooseConvTilings(problem, options);
    if (tilings.empty() || tilings[0].blocks(problem.layout) > kMostConvBlocks) return std::nullopt;
  }
  return dtype;
}

ConvProblem DescribeTileConv(const Region& region, const Node& conv, const PassOptions& options) {
  ConvProblem problem{PatchLayout::Of(ConvShape::Of(conv), conv.operands[0]->dtype(), options)};
  problem.epilogue = ConvEpilogue::Of(region, conv, problem.layout);
  DescribeLoads(region, conv.operands[0], problem);
  for (const Value* output : region.outputs) problem.stored_bytes += output->type.bytes();
  return problem;
}

ConvSchedule ScheduleTileConv(const Region& region, const Node& conv, const PassOptions& options) {
  ConvSchedule schedule{&conv, DescribeTileConv(region, conv, options)};
  schedule.tilings = ChooseConvTilings(schedule.problem, options);
  if (schedule.tilings.empty()) throw Refusal("no tile of the convolution holds a whole window");
  return schedule;
}

}  // namespace opf
