#include "codegen/conv/epilogue.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/scalar/roofline.h"
#include "passes/fusion/early_fusion.h"

namespace opf {
namespace {

using Sink = ConvEpilogue::Sink;
using BoxIndex = std::array<Index, 4>;

// The most sums that one thread takes.
constexpr int64_t kMaxWindow = 256;

Box Coordinates(int64_t number, const Box& sizes) {
  Box at;
  for (int axis = 3; axis > 0; number /= sizes[axis--]) at[axis] = number % sizes[axis];
  at[0] = number;
  return at;
}

Index Position(const Index& image, const BoxIndex& at, const Box& sizes, bool channels_last) {
  Index position = image;
  for (const int64_t axis : channels_last ? Box{1, 2, 3, 0} : Box{0, 1, 2, 3})
    position = position * sizes[axis] + at[axis];
  return position;
}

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

// The program of one thread's box.
class BoxProgram {
 public:
  BoxProgram(const ConvEpilogue& epilogue, const Box& repeats,
             const std::array<int64_t, 5>& strides, const Collected& collected)
      : epilogue_(epilogue),
        repeats_(repeats),
        strides_(strides),
        collected_(collected),
        // Views drop an axis of one element, so a lone image must be no variable.
        image_(program_.Variable("image", epilogue.batch,
                                 epilogue.batch == 1 ? Varies::kWithinBlock : Varies::kWithExtent)),
        in_tile_image_(program_.Variable("in_tile_image", epilogue.batch, Varies::kWithinBlock)),
        staged_(in_tile_image_ * strides[0]),
        box_(ShareOf(epilogue.window)) {
    for (int axis = 0; axis < 4; ++axis) {
      const std::string name(1, "cdhw"[axis]);
      const int64_t count = epilogue.windows(axis) / repeats[axis];
      number_[axis] = program_.Variable(name, count, Varies::kWithinBlock);
      in_tile_[axis] = program_.Variable("in_tile_" + name, count, Varies::kWithinBlock);
      staged_ = staged_ + in_tile_[axis] * (box_[axis] * strides[axis + 1]);
    }
    first_sum_ = Position(image_, Within(number_, box_, {}), epilogue.sizes, false);
  }

  ScalarProgram Build(const Region& region) && {
    std::vector<Element> elements;
    for (const Sink& sink : epilogue_.sinks) {
      const Box share = ShareOf(sink.per_window);
      for (int64_t i = 0; i < Volume(share); ++i) {
        elements.push_back(
            {sink.stored.source, Position(image_, Within(number_, share, Coordinates(i, share)),
                                          epilogue_.SizesOf(sink), sink.channels_last)});
      }
    }
    const auto read = [&](const Index& position) {
      return LoadSum(position, std::ssize(region.inputs));
    };
    const std::vector<Scalar> values = ScalarizeValues(
        region, elements, program_, {epilogue_.sums, read, kLongestWindowReduction});
    for (size_t output = 0, first = 0; output < epilogue_.sinks.size(); ++output) {
      const size_t count = Volume(ShareOf(epilogue_.sinks[output].per_window));
      Deliver(region, output, std::span(elements).subspan(first, count),
              std::span(values).subspan(first, count));
      first += count;
    }
    return std::move(program_);
  }

 private:
  Box ShareOf(Box per_window) const {
    std::ranges::transform(per_window, repeats_, per_window.begin(), std::multiplies<>());
    return per_window;
  }

  // A place in the box of this number, where boxes have these extents.
  static BoxIndex Within(BoxIndex number, const Box& extents, const Box& offset) {
    for (int axis = 0; axis < 4; ++axis) number[axis] = number[axis] * extents[axis] + offset[axis];
    return number;
  }

  Scalar LoadSum(const Index& position, int64_t input) {
    const Index offset = position + first_sum_ * -1;
    const Box at = Coordinates(offset.constant, epilogue_.sizes);
    if (!offset.terms.empty() || offset.constant < 0 ||
        !std::ranges::equal(at, box_, std::less<>()))
      return program_.Refuse(Refusal::Kind::kOtherThread, "it reads beyond its window");
    return program_.Add({.kind = Instruction::Kind::kLoad,
                         .dtype = DType::kF32,
                         .index = staged_ + std::inner_product(at.begin(), at.end(),
                                                               strides_.begin() + 1, int64_t{0}),
                         .number = input});
  }

  void Deliver(const Region& region, size_t output, std::span<const Element> elements,
               std::span<const Scalar> values) {
    const Sink& sink = epilogue_.sinks[output];
    const Box share = ShareOf(sink.per_window);
    if (sink.total != nullptr) {
      const int64_t each = Volume(share) / share[0];
      for (int64_t channel = 0; channel < share[0]; ++channel) {
        const std::span own = values.subspan(channel * each, each);
        program_.HandOver(absl::StrCat("total", output, "[", channel, "]"), DType::kF32,
                          {own.begin(), own.end()});
      }
      return;
    }
    for (int64_t i = 0; i < Volume(share); ++i) {
      program_.Store(output, sink.stored.source->dtype(), values[i],
                     std::cmp_equal(output, collected_.sink)
                         ? AmongRuns(sink, Coordinates(i, share))
                         : StoredAt(region, output,
                                    sink.stored.Place(elements[i].position, program_), program_));
    }
  }

  Index AmongRuns(const Sink& sink, const Box& offset) {
    const Box sizes = epilogue_.SizesOf(sink);
    const Box share = ShareOf(sink.per_window);
    const BoxIndex local = Within(in_tile_, share, offset);
    BoxIndex start = Within(number_, share, offset);
    Index run =
        (in_tile_image_ + offset[0] * collected_.extents[0]) * collected_.extents[1] + local[1];
    Index in_run = local[3];
    if (collected_.joins_rows) {
      start[2] = program_.Variable("first_h", sizes[2], Varies::kWithinBlock) * share[2];
      start[3] = {};
      in_run = in_run + local[2] * sizes[3];
    } else {
      start[3] = program_.Variable("first_w", sizes[3], Varies::kWithinBlock) * share[3];
      run = run * collected_.extents[2] + local[2];
    }
    const int64_t sector = kSectorBytes / ByteWidth(sink.stored.source->dtype());
    return run * collected_.pitch +
           program_.Remainder(Position(image_, start, sizes, false), sector) + in_run;
  }

  const ConvEpilogue& epilogue_;
  const Box& repeats_;
  const std::array<int64_t, 5>& strides_;
  const Collected& collected_;
  ScalarProgram program_;
  Index image_, in_tile_image_, staged_, first_sum_;
  Box box_;
  BoxIndex number_, in_tile_;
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
  epilogue.stores_with_gaps = !region.spacings.empty();
  // The threads of a total lie side by side in a warp.
  epilogue.stores_channels_last &= !epilogue.has_totals();
  const ScalarProgram program = OneWindowProgram(region, epilogue);
  if (program.refusal()) return *program.refusal();
  epilogue.instructions = CountWork(program).per_row;
  return epilogue;
}

bool ConvEpilogue::has_totals() const {
  return std::ranges::any_of(sinks, [](const Sink& sink) { return sink.total != nullptr; });
}

Box ConvEpilogue::SizesOf(const Sink& sink) const {
  Box own;
  for (int axis = 0; axis < 4; ++axis) own[axis] = windows(axis) * sink.per_window[axis];
  return own;
}

ScalarProgram ConvEpilogue::Scalarize(const Region& region, const Box& repeats,
                                      const std::array<int64_t, 5>& strides,
                                      const Collected& collected) const {
  return BoxProgram(*this, repeats, strides, collected).Build(region);
}

}  // namespace opf
