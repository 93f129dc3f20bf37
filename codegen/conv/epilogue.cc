#include "codegen/conv/epilogue.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/conv/box_program.h"
#include "codegen/conv/plane_reductions.h"
#include "codegen/scalar/roofline.h"
#include "passes/fusion/early_fusion.h"

namespace opf {
namespace {

using Sink = ConvEpilogue::Sink;

// The most sums that one thread takes.
constexpr int64_t kMaxWindow = 256;

// The box of sums that the first element of `value` depends on.
OrRefusal<Box> FirstWindow(const Region& region, const Value* value, const ConvEpilogue& epilogue) {
  Box window = {1, 1, 1, 1};
  ScalarProgram program;
  const auto read = [&](const Index& position) {
    if (!position.terms.empty() || position.constant < 0)
      return program.Refuse(Refusal::Kind::kOtherThread, "it gathers from the sums");
    const Box at = Coordinates(position.constant, epilogue.sizes);
    for (int axis = 0; axis < 4; ++axis) window[axis] = std::max(window[axis], at[axis] + 1);
    return program.Add(
        {.kind = Instruction::Kind::kLoad, .dtype = DType::kF32, .index = position, .number = -1});
  };
  ScalarizeValues(region, {{value, {}}}, program, {epilogue.sums, read, kLongestWindowReduction});
  if (program.refusal()) return *program.refusal();
  return window;
}

// Every box that divides `window` and has this volume.
std::vector<Box> PartsOf(const Box& window, int64_t volume) {
  std::vector<Box> parts;
  for (int64_t number = 0; number < Volume(window); ++number) {
    Box part = Coordinates(number, window);
    bool divides = true;
    for (int axis = 0; axis < 4; ++axis) divides &= window[axis] % ++part[axis] == 0;
    if (divides && Volume(part) == volume) parts.push_back(part);
  }
  return parts;
}

// Before there is a tile, any strides do that keep the sums of a window apart.
ScalarProgram OneWindowProgram(const Region& region, const ConvEpilogue& epilogue) {
  return epilogue.Scalarize(region, {1, 1, 1, 1}, {0, 1 << 24, 1 << 16, 1 << 8, 1});
}

// Tries the shapes that the sink's size allows, until its program stays within a window.
std::optional<Sink> FitSink(const Region& region, Sink sink, ConvEpilogue alone) {
  int64_t windows = alone.batch;
  for (int axis = 0; axis < 4; ++axis) windows *= alone.windows(axis);
  const int64_t elements = sink.stored.source->type.elements();
  for (const Box& part : PartsOf(alone.window, elements % windows == 0 ? elements / windows : 0)) {
    for (const bool channels_last : {false, true}) {
      sink.per_window = part;
      sink.channels_last = channels_last;
      if (sink.total != nullptr) {
        const Box sizes = alone.SizesOf(sink);
        const int64_t length = elements / sink.total->result()->type.elements();
        if (channels_last || length % (Volume(sizes) / sizes[0]) != 0 ||
            Volume(sizes) % length != 0)
          continue;
      }
      alone.sinks = {sink};
      if (!OneWindowProgram(region, alone).refusal()) return sink;
    }
  }
  return std::nullopt;
}

bool StoresChannelsLast(const Sink& sink, const ConvEpilogue& epilogue) {
  const Box sizes = epilogue.SizesOf(sink);
  if (sink.total != nullptr || sizes[0] == 1) return false;
  ScalarProgram program;
  const Index second_channel = Position({}, {Index{1, {}}}, sizes, sink.channels_last);
  return sink.stored.Place(second_channel, program).constant == 1;
}

void ChooseStagedInputs(const Region& region, const ScalarProgram& program,
                        ConvEpilogue& epilogue) {
  constexpr int64_t kMostStagedBytes = 2048;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    const int input = static_cast<int>(load.number);
    if (load.kind != Instruction::Kind::kLoad || input >= std::ssize(region.inputs) ||
        region.input_spacings.contains(input))
      continue;
    const Type& type = region.inputs[input]->type;
    if (type.bytes() % 4 != 0 || epilogue.staged_bytes + type.bytes() > kMostStagedBytes) continue;
    if (epilogue.staged_inputs.emplace(input, epilogue.staged_bytes).second)
      epilogue.staged_bytes += RoundUp(type.bytes(), 16);
  }
}

// A sum around a pivot is less accurate than a plain one if that is an outlier, and overflows
// sooner. Neither shows in fp16.
void ShareDeviations(std::vector<Sink>& sinks) {
  for (Sink& sum : sinks) {
    if (sum.total == nullptr || sum.total->op != Op::kReduceSum) continue;
    const Value* values = BeforeReinterpreting(sum.total->operands[0]);
    const auto same = std::ranges::find_if(sinks, [&](const Sink& other) {
      return other.total != nullptr && other.total->op == Op::kComposite &&
             other.total->result()->type == sum.total->result()->type &&
             other.per_window == sum.per_window &&
             BeforeReinterpreting(other.total->operands[0]) == values;
    });
    if (same != sinks.end() && values->dtype() == DType::kF16)
      sum.given_by = static_cast<int>(same - sinks.begin());
  }
}

// The sums lie in shared memory.
class StagedBoxProgram final : public BoxProgram {
 public:
  StagedBoxProgram(const ConvEpilogue& epilogue, const Box& repeats,
                   const std::array<int64_t, 5>& strides, const Collected& collected)
      : BoxProgram(epilogue, repeats),
        strides_(strides),
        collected_(collected),
        in_tile_image_(program().Variable("in_tile_image", epilogue.batch, Varies::kWithinBlock)) {}

 private:
  Scalar Sum(const Region& region, const Box& in_box) override {
    const BoxIndex at = Within(in_tile(), box(), in_box);
    return program().Add({.kind = Instruction::Kind::kLoad,
                          .dtype = DType::kF32,
                          .index = std::inner_product(at.begin(), at.end(), strides_.begin() + 1,
                                                      in_tile_image_ * strides_[0]),
                          .number = std::ssize(region.inputs)});
  }

  void Deliver(const Region& region, size_t output, std::span<const Element> elements,
               std::span<const Scalar> values) override {
    const Sink& sink = epilogue().sinks[output];
    const Box share = ShareOf(sink.per_window);
    if (sink.total != nullptr) {
      const int64_t each = Volume(share) / share[0];
      for (int64_t channel = 0; channel < share[0]; ++channel) {
        const std::span own = values.subspan(channel * each, each);
        program().HandOver(absl::StrCat("total", output, "[", channel, "]"), DType::kF32,
                           {own.begin(), own.end()});
      }
      return;
    }
    for (int64_t i = 0; i < Volume(share); ++i) {
      program().Store(output, sink.stored.source->dtype(), values[i],
                      std::cmp_equal(output, collected_.sink)
                          ? AmongRuns(sink, Coordinates(i, share))
                          : StoredPlace(region, output, elements[i]));
    }
  }

  Index AmongRuns(const Sink& sink, const Box& offset) {
    const Box sizes = epilogue().SizesOf(sink);
    const Box share = ShareOf(sink.per_window);
    const BoxIndex local = Within(in_tile(), share, offset);
    BoxIndex start = Within(number(), share, offset);
    Index run =
        (in_tile_image_ + offset[0] * collected_.extents[0]) * collected_.extents[1] + local[1];
    Index in_run = local[3];
    if (collected_.joins_rows) {
      start[2] = program().Variable("first_h", sizes[2], Varies::kWithinBlock) * share[2];
      start[3] = {};
      in_run = in_run + local[2] * sizes[3];
    } else {
      start[3] = program().Variable("first_w", sizes[3], Varies::kWithinBlock) * share[3];
      run = run * collected_.extents[2] + local[2];
    }
    const int64_t sector = kSectorBytes / ByteWidth(sink.stored.source->dtype());
    return run * collected_.pitch +
           program().Remainder(Position(image(), start, sizes, false), sector) + in_run;
  }

  const std::array<int64_t, 5>& strides_;
  const Collected& collected_;
  Index in_tile_image_;
};

}  // namespace

OrRefusal<ConvEpilogue> ConvEpilogue::Of(const Region& region, const Node& conv,
                                         const PatchLayout& layout) {
  ConvEpilogue epilogue{.sums = conv.result(),
                        .batch = layout.batch,
                        .sizes = {layout.groups * layout.output_channels, layout.axes[0].output,
                                  layout.axes[1].output, layout.axes[2].output}};
  int reductions = 0;
  for (const Node* node : region.nodes) {
    reductions += IsReduce(node->op) && !IsPlaneReduction(*node) ? 1 : 0;
    const auto is_inside = [&](const Node* user) {
      return std::ranges::count(region.nodes, user) > 0;
    };
    if (IsPlaneReduction(*node) && std::ranges::any_of(node->result()->users, is_inside))
      return Refusal{Refusal::Kind::kEpilogue,
                     "it needs a reduction over many tiles to be finished"};
  }
  for (const Value* output : region.outputs) {
    Sink sink{Permuted::Of(region, output)};
    if (IsPlaneReduction(*output->producer))
      sink = {{output->producer->operands[0]}, output->producer};
    const OrRefusal<Box> own = FirstWindow(region, sink.stored.source, epilogue);
    if (!own) return own.refusal();
    std::ranges::transform(epilogue.window, *own, epilogue.window.begin(),
                           std::lcm<int64_t, int64_t>);
    epilogue.sinks.push_back(std::move(sink));
  }
  if (Volume(epilogue.window) > kMaxWindow || layout.output_channels % epilogue.window[0] != 0 ||
      !std::ranges::equal(epilogue.window, epilogue.sizes, std::less_equal<>())) {
    return Refusal{Refusal::Kind::kTooLarge,
                   absl::StrCat("a thread takes at most ", kMaxWindow,
                                " sums of a convolution, all of one group")};
  }
  // A softmax would subtract it from values that were rounded since, and might then overflow.
  const auto is_extreme = [](const Sink& sink) {
    return sink.total != nullptr &&
           (sink.total->op == Op::kReduceMax || sink.total->op == Op::kReduceMin);
  };
  if (std::ranges::any_of(epilogue.sinks, is_extreme) &&
      !std::ranges::all_of(epilogue.sinks, &Sink::total))
    return Refusal{Refusal::Kind::kEpilogue,
                   "a maximum or minimum over many tiles is taken only if nothing else is stored"};
  for (Sink& sink : epilogue.sinks) {
    const std::optional<Sink> fitted = FitSink(region, sink, epilogue);
    if (!fitted) {
      return Refusal{Refusal::Kind::kOtherThread,
                     "it needs windows of the convolution that overlap, or are padded"};
    }
    sink = *fitted;
    epilogue.stores_channels_last |= StoresChannelsLast(sink, epilogue);
    if (Volume(sink.per_window) > 1 || reductions > 1) epilogue.held = Volume(epilogue.window);
  }
  ShareDeviations(epilogue.sinks);
  epilogue.stores_with_gaps = !region.spacings.empty();
  // The threads of a total lie side by side in a warp.
  epilogue.stores_channels_last &= !epilogue.has_totals();
  const ScalarProgram program = OneWindowProgram(region, epilogue);
  if (program.refusal()) return *program.refusal();
  ChooseStagedInputs(region, program, epilogue);
  epilogue.instructions = CountWork(program).per_row;
  return epilogue;
}

bool ConvEpilogue::has_totals() const {
  return std::ranges::any_of(sinks, [](const Sink& sink) { return sink.total != nullptr; });
}

int ConvEpilogue::LargestPlanarSink() const {
  int largest = -1;
  int64_t most = 0;
  for (int i = 0; i < std::ssize(sinks) && !stores_channels_last; ++i) {
    const Sink& sink = sinks[i];
    const Type& type = sink.stored.source->type;
    const bool is_plain =
        sink.total == nullptr && !sink.channels_last && sink.stored.to_output.empty();
    if (!is_plain || Widened(type.dtype) != DType::kF32 || type.bytes() <= most) continue;
    most = type.bytes();
    largest = i;
  }
  return largest;
}

Box ConvEpilogue::SizesOf(const Sink& sink) const {
  Box own;
  for (int axis = 0; axis < 4; ++axis) own[axis] = windows(axis) * sink.per_window[axis];
  return own;
}

ScalarProgram ConvEpilogue::Scalarize(const Region& region, const Box& repeats,
                                      const std::array<int64_t, 5>& strides,
                                      const Collected& collected) const {
  return StagedBoxProgram(*this, repeats, strides, collected).Build(region);
}

}  // namespace opf
