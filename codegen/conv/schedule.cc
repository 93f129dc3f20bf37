#include "codegen/conv/schedule.h"

#include <algorithm>

#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

// Beyond these, no tile would fit, and looking for one would take long.
constexpr int64_t kMostTaps = 1024;
constexpr int64_t kMostPhases = 64;
constexpr int64_t kMostWeightsInRow = int64_t{1} << 20;
constexpr int64_t kMostExtent = int64_t{1} << 28;
constexpr int64_t kMostConvBlocks = int64_t{1} << 30;
// A shorter convolution has about one tile for each worker.
constexpr double kLeastPersistentUs = 8;

// Looks at the first load behind the first two channels of the image.
std::optional<Refusal> DescribeLoads(const Region& region, const Value* image,
                                     ConvProblem& problem) {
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
    // A part of a Concat may take a remainder of the channel.
    problem.loads_channels_last =
        channels > 1 && std::ranges::any_of(load.index.terms, [&](const auto& term) {
          const Instruction& index = program[term.first];
          return term == channel.terms[0] ||
                 (term.second == 1 && index.kind == Instruction::Kind::kRemainder &&
                  index.index == channel);
        });
  }
  return program.refusal();
}

ConvProblem Alone(const Node& conv, DType dtype, const PassOptions& options) {
  ConvProblem problem{PatchLayout::Of(ConvShape::Of(conv), dtype, options)};
  problem.epilogue = *ConvEpilogue::Of({{&conv}, {}, {conv.result()}}, conv, problem.layout);
  return problem;
}

}  // namespace

std::optional<DType> TileOperandsOf(const Node& conv, const PassOptions& options) {
  const DType dtype = options.Narrowed(conv.operands[0]->dtype());
  const ConvShape shape = ConvShape::Of(conv);
  const int64_t taps = Product(shape.kernel);
  // A depthwise convolution has no sums over channels for tensor cores to do.
  if (!options.PicksGenerated(conv.origins) || Widened(dtype) != DType::kF32 ||
      shape.kernel.size() > 3 || shape.flops() == 0 || conv.operands[0]->type.elements() == 0 ||
      conv.result()->type.elements() == 0 || (shape.input_channels() == 1 && shape.groups > 1) ||
      taps > kMostTaps || taps * shape.input_channels() > kMostWeightsInRow ||
      (shape.transposed && Product(shape.strides) > kMostPhases) ||
      std::max(std::ranges::max(shape.wide), std::ranges::max(shape.pads)) > kMostExtent ||
      std::max(std::ranges::max(shape.strides), std::ranges::max(shape.dilations)) > kMostTaps) {
    return std::nullopt;
  }
  ConvProblem problem = Alone(conv, dtype, options);
  if (problem.layout.is_split && options.strict) return std::nullopt;
  // It must fit alone, in either layout.
  for (const bool channels_last : {false, true}) {
    problem.loads_channels_last = problem.epilogue.stores_channels_last = channels_last;
    const std::vector<ConvTiling> tilings = ChooseConvTilings(problem, options);
    if (tilings.empty() || tilings[0].blocks(problem.layout) > kMostConvBlocks) return std::nullopt;
  }
  return dtype;
}

std::optional<double> ChannelsLastConvUs(const Node& conv, const PassOptions& options) {
  const std::optional<DType> dtype = TileOperandsOf(conv, options);
  if (!dtype) return std::nullopt;
  ConvProblem problem = Alone(conv, *dtype, options);
  problem.loads_channels_last = problem.epilogue.stores_channels_last = true;
  problem.loaded_bytes = ByteWidth(*dtype);
  problem.stored_bytes = conv.result()->type.bytes();
  const std::vector<ConvTiling> tilings = ChooseConvTilings(problem, options);
  if (tilings.empty()) return std::nullopt;
  return std::max(tilings[0].time_us,
                  options.device.MemoryUs(conv.operands[0]->type.bytes() + problem.stored_bytes));
}

OrRefusal<ConvProblem> DescribeConvProblem(const Region& region, const Node& conv,
                                           const PassOptions& options) {
  ConvProblem problem{PatchLayout::Of(ConvShape::Of(conv), conv.operands[0]->dtype(), options)};
  const OrRefusal<ConvEpilogue> epilogue = ConvEpilogue::Of(region, conv, problem.layout);
  if (!epilogue) return epilogue.refusal();
  if (epilogue->stores_with_gaps && epilogue->has_totals())
    return Refusal{Refusal::Kind::kEpilogue, "reductions over many tiles are stored without gaps"};
  problem.epilogue = *epilogue;
  if (std::optional<Refusal> refusal = DescribeLoads(region, conv.operands[0], problem))
    return *refusal;
  problem.stored_bytes = region.stored_bytes();
  for (int i = 0; i < std::ssize(region.inputs); ++i) {
    const Type& type = region.inputs[i]->type;
    if (i != problem.image_input && type.elements() == conv.result()->type.elements())
      problem.epilogue_bytes += type.bytes();
  }
  return problem;
}

OrRefusal<ConvSchedule> ScheduleConv(const Region& region, const Node& conv,
                                     const PassOptions& options) {
  const OrRefusal<ConvProblem> problem = DescribeConvProblem(region, conv, options);
  if (!problem) return problem.refusal();
  ConvSchedule schedule{&conv, *problem, ChooseConvTilings(*problem, options)};
  if (schedule.tilings.empty()) return NoTileFits();
  const DeviceDescription& device = options.device;
  const PatchLayout& layout = problem->layout;
  Cost& cost = schedule.cost = Traffic(
      region, device.matmul_flops_per_us(layout.dtype, true) / (layout.is_split ? 3 : 1), device);
  double time_us = schedule.tilings[0].time_us;
  if (time_us >= kLeastPersistentUs || options.persistent_conv_blocks > 0) {
    schedule.persistent_tilings =
        ChoosePersistentTilings(region, ConvShape::Of(conv), *problem, options);
  }
  if (!schedule.persistent_tilings.empty()) {
    time_us = std::min(time_us, schedule.persistent_tilings[0].time_us);
    if (options.persistent_conv_blocks > 0) {
      schedule.tilings.clear();
      schedule.persistent_tilings.resize(std::min<size_t>(schedule.persistent_tilings.size(), 4));
    }
  }
  cost.time_us = device.rates().launch_us + std::max(cost.time_us, time_us);
  return schedule;
}

bool IsGatheredInParts(const Value* concat) {
  constexpr size_t kMostParts = 8;
  const Node& node = *concat->producer;
  const int64_t axis = node.concat().axis;
  const auto is_whole_vectors = [&](const Value* part) {
    const Ints sizes = part->type.sizes();
    return Product(sizes) > 0 && sizes[axis] * ByteWidth(part->dtype()) % kTileAlignment == 0;
  };
  return node.operands.size() <= kMostParts && concat->users.size() == 1 &&
         node.role != Role::kGrows && std::ranges::all_of(node.operands, is_whole_vectors);
}

Refusal NoTileFits() {
  return {Refusal::Kind::kTooLarge, "no tile of the convolution holds a whole window"};
}

}  // namespace opf
