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
constexpr int64_t kMostTaps = 49;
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
    const Index in_plane = program.Variable("y", sizes[0], Varies::kWithinBlock) * sizes[1] +
                           program.Variable("x", sizes[1], Varies::kWithinBlock);
    const Index first = program.Variable("pair", conv.groups / 2, Varies::kWithinBlock) * 2;
    pixel = image * Product(sizes) + in_plane;
    for (const int half : {0, 1}) {
      channels_first[half] = (image * conv.groups + first + half) * Product(sizes) + in_plane;
      channels_last[half] = pixel * conv.groups + first + half;
    }
  }

  Index pixel;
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

// The GEMMs may be null.
struct Layers {
  const Node *expansion, *depthwise, *projection;
};

std::optional<Layers> FindLayers(const Region& region) {
  Layers layers{};
  for (const Node* node : region.nodes) {
    if (ReductionLength(*node) == 0) continue;
    const bool is_depthwise = IsShortDepthwise(*node);
    const Node*& own = is_depthwise                  ? layers.depthwise
                       : layers.depthwise == nullptr ? layers.expansion
                                                     : layers.projection;
    const bool is_plain =
        node->op == Op::kGemm && node->operands.size() == 2 && node->result()->shape()[0] == 1;
    if (std::exchange(own, node) != nullptr || !(is_depthwise || is_plain)) return std::nullopt;
  }
  return layers;
}

// What the depthwise convolution's image is read from.
const Value* SourceOfImage(const Region& region, const Layers& layers) {
  return layers.expansion != nullptr ? layers.expansion->result()
                                     : region.BeforeViews(layers.depthwise->operands[0]);
}

// Only the layer behind it can read each one's sums.
OnChip SumsOf(const Value* sums, std::function<Scalar(const Index&)> read, const Layers& layers,
              ScalarProgram& program) {
  OnChip on_chip{sums, std::move(read)};
  for (const Node* layer : {layers.expansion, layers.depthwise, layers.projection}) {
    if (layer != nullptr) on_chip.staged.push_back(layer->result());
  }
  on_chip.read_staged = [&program](size_t /*which*/, const Index& /*position*/) {
    return program.Refuse(Refusal::Kind::kEpilogue,
                          "only the next convolution can read one's result");
  };
  return on_chip;
}

ScalarProgram ScalarizeActivation(const Region& region, const Layers& layers,
                                  const ConvShape& conv) {
  ScalarProgram program;
  const PairPlaces at(conv, conv.wide, program);
  const Value* image = layers.depthwise->operands[0];
  program.HandOver(
      "give", image->dtype(),
      ScalarizeValues(region, {{image, at.channels_first[0]}, {image, at.channels_first[1]}},
                      program,
                      SumsOf(SourceOfImage(region, layers), PairReader(at.channels_last, program),
                             layers, program)));
  return program;
}

// `sums` is the last layer's, and each output is stored at these of its positions.
void StoreOutputs(const Region& region, std::span<const Index> positions, const OnChip& sums,
                  ScalarProgram& program, Scalar mask = kAlways) {
  std::vector<Element> elements;
  for (const Value* output : region.outputs) {
    if (output->type.elements() != sums.value->type.elements()) {
      program.Refuse(Refusal::Kind::kShapes, "it would store results of different sizes");
      return;
    }
    for (const Index& position : positions) elements.push_back({output, position});
  }
  const std::vector<Scalar> values = ScalarizeValues(region, elements, program, sums);
  for (size_t i = 0; i < elements.size(); ++i) {
    const size_t output = i / positions.size();
    program.Store(output, elements[i].value->dtype(), values[i],
                  StoredAt(region, output, elements[i].position, program), mask);
  }
}

ScalarProgram ScalarizeFinish(const Region& region, const Layers& layers, const ConvShape& conv) {
  ScalarProgram program;
  const PairPlaces at(conv, conv.narrow, program);
  const OnChip sums =
      SumsOf(layers.depthwise->result(), PairReader(at.channels_first, program), layers, program);
  if (layers.projection == nullptr) {
    StoreOutputs(region, at.channels_last, sums, program);
  } else {
    const Value* a = layers.projection->operands[0];
    program.HandOver("give", a->dtype(),
                     ScalarizeValues(region, {{a, at.channels_last[0]}, {a, at.channels_last[1]}},
                                     program, sums));
  }
  return program;
}

ScalarProgram ScalarizeProjection(const Region& region, const Layers& layers,
                                  const ConvShape& conv) {
  ScalarProgram program;
  const int64_t channels = layers.projection->result()->shape()[2].constant();
  const PairPlaces at(conv, conv.narrow, program);
  const Index first =
      at.pixel * channels + program.Variable("quad", channels / 4, Varies::kWithinBlock) * 4;
  const std::array positions = {first, first + 1, first + 2, first + 3};
  const auto read = [&](const Index& position) {
    const auto* found = std::ranges::find(positions, position);
    return found != positions.end()
               ? program.Held("sums", found - positions.begin())
               : program.Refuse(Refusal::Kind::kOtherThread, "it reads another thread's sums");
  };
  StoreOutputs(region, positions, SumsOf(layers.projection->result(), read, layers, program),
               program, program.MaskVariable("exists", Varies::kWithinBlock));
  return program;
}

bool SuitsProjection(int64_t channels, int64_t projected) {
  return channels <= kMostDepth && channels % 8 == 0 && projected <= kMostDepth &&
         projected % 4 == 0;
}

// The image as it is stored, with a row for each pixel.
std::optional<TensorMap> MapImage(const Region& region, const Layers& layers) {
  const Value* image = layers.depthwise->operands[0];
  const Value* source = SourceOfImage(region, layers);
  const int64_t channels = image->shape()[1].constant();
  const int input = region.InputIndex(source);
  const std::optional<int64_t> pitch = PitchOfRows(region.input_spacings, input, channels);
  if (input < 0 || !pitch || channels * ByteWidth(image->dtype()) % kTileAlignment != 0 ||
      source->type.elements() != image->type.elements())
    return std::nullopt;
  return TensorMap{.argument = input,
                   .dtype = image->dtype(),
                   .matrices = 1,
                   .rows = image->type.elements() / channels,
                   .columns = channels,
                   .pitch = *pitch};
}

std::optional<DepthwiseSchedule> MapLayers(const Region& region, const Layers& layers,
                                           const PassOptions& options) {
  const auto [expansion, depthwise, projection] = layers;
  const Value* image = depthwise->operands[0];
  if (!SuitsEpilogue(*depthwise, expansion != nullptr ? ReductionLength(*expansion) : 0))
    return std::nullopt;
  const auto has_pixels = [&](const Node& gemm, const Value* matrix, const Value* planar) {
    return gemm.operands[0]->dtype() == image->dtype() && matrix->shape()[2] == image->shape()[1] &&
           matrix->type.elements() == planar->type.elements();
  };
  const Node* gemm = expansion != nullptr ? expansion : projection;
  DepthwiseSchedule schedule{.sums = gemm != nullptr ? gemm->result() : nullptr};
  std::optional<TensorMap> pixels;
  if (expansion != nullptr) {
    pixels = MapStoredOperand(region, *expansion, 0, options);
    schedule.expansion = MapStoredOperand(region, *expansion, 1, options);
    if (!schedule.expansion || !has_pixels(*expansion, expansion->result(), image))
      return std::nullopt;
  } else {
    pixels = MapImage(region, layers);
  }
  if (!pixels || pixels->windows) return std::nullopt;
  schedule.pixels = *pixels;
  if (projection == nullptr) return schedule;
  schedule.projection = MapStoredOperand(region, *projection, 1, options);
  if (!schedule.projection ||
      !has_pixels(*projection, projection->operands[0], depthwise->result()) ||
      !SuitsProjection(schedule.projection->columns, schedule.projection->rows) ||
      options.checks_fp16_range)
    return std::nullopt;
  return schedule;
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

bool ProjectsDepthwise(const Node& pointwise, const PassOptions& options) {
  constexpr int kMostSteps = 12;
  const ConvShape conv = ConvShape::Of(pointwise);
  const Walked sources = WalkProducers(pointwise.operands[0], kMostSteps, [&](const Node& node) {
    if (IsShortDepthwise(node) && SuitsEpilogue(node, 0)) return Visit::kFound;
    return FollowIf(IsElementwise(node.op) || node.op == Op::kTranspose);
  });
  return options.fuse && sources.found != nullptr &&
         SuitsProjection(conv.input_channels(), conv.output_channels());
}

const Node* FindDepthwise(const Region& region) {
  const auto found =
      std::ranges::find_if(region.nodes, [](const Node* node) { return IsShortDepthwise(*node); });
  return found == region.nodes.end() ? nullptr : *found;
}

OrRefusal<DepthwiseSchedule> ScheduleDepthwise(const Region& region, const PassOptions& options) {
  const std::optional<Layers> layers = FindLayers(region);
  std::optional<DepthwiseSchedule> mapped =
      layers ? MapLayers(region, *layers, options) : std::nullopt;
  if (!mapped) {
    return Refusal{
        Refusal::Kind::kEpilogue, "the depthwise convolution does not fit the GEMM",
        absl::StrCat("one with up to ", kMostTaps, " taps can follow a 16-bit pointwise ",
                     "convolution of up to ", kMostDepth,
                     " stored channels, and one of up to as many channels can lead to another")};
  }
  DepthwiseSchedule schedule = std::move(*mapped);
  const ConvShape conv = AsPlanar(*layers->depthwise);
  schedule.taps = ScalarizeTaps(region, *layers->depthwise, conv);
  schedule.activate = ScalarizeActivation(region, *layers, conv);
  schedule.finish = ScalarizeFinish(region, *layers, conv);
  if (layers->projection != nullptr) schedule.project = ScalarizeProjection(region, *layers, conv);
  for (const ScalarProgram* program :
       {&schedule.taps, &schedule.activate, &schedule.finish, &schedule.project}) {
    if (program->refusal()) return *program->refusal();
  }
  const DeviceDescription& device = options.device;
  // A program has two elements, and about a quarter of it is the same for all of a thread's.
  const auto per_element = [](const ScalarProgram& program) {
    return CountRoundedWork(program) * 3 / 8;
  };
  schedule.problem = {conv,
                      schedule.expansion ? schedule.expansion->columns : 0,
                      schedule.projection ? schedule.projection->rows : 0,
                      per_element(schedule.activate),
                      per_element(schedule.finish),
                      CountRoundedWork(schedule.project) / 4};
  schedule.tilings = ChooseDepthwiseTilings(schedule.problem, device);
  if (schedule.tilings.empty())
    return Refusal{Refusal::Kind::kTooLarge, "no tile holds a window of the depthwise convolution"};
  Cost& cost = schedule.cost =
      Traffic(region, device.matmul_flops_per_us(schedule.pixels.dtype, true), device);
  cost.time_us = device.rates().launch_us + std::max(cost.time_us, schedule.tilings[0].time_us);
  return schedule;
}

}  // namespace opf
