#include "passes/conv_epilogue.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "passes/cost_model.h"

namespace opf {
namespace {

using Sink = ConvEpilogue::Sink;
using BoxIndex = std::array<Index, 4>;

// The longest reduction, and the most sums, that one thread takes.
constexpr int64_t kMaxWindowReduction = 128;
constexpr int64_t kMaxWindow = 256;

Box Coordinates(int64_t number, const Box& sizes) {
  Box at;
  for (int axis = 3; axis > 0; number /= sizes[axis--]) at[axis] = number % sizes[axis];
  at[0] = number;
  return at;
}

Index Position(const Index& image, const BoxIndex& at, const Box& sizes, bool channels_last) {
  Index position = image;
  for (const int axis : channels_last ? Box{1, 2, 3, 0} : Box{0, 1, 2, 3})
    position = position * sizes[axis] + at[axis];
  return position;
}

// The box of sums that the first element of `value` depends on.
Box FirstWindow(const Region& region, const Value* value, const ConvEpilogue& epilogue) {
  Box window = {1, 1, 1, 1};
  ScalarProgram program;
  const auto read = [&](const Index& position) {
    if (!position.terms.empty() || position.constant < 0) throw Refusal("it gathers from the sums");
    const Box at = Coordinates(position.constant, epilogue.sizes);
    for (int axis = 0; axis < 4; ++axis) window[axis] = std::max(window[axis], at[axis] + 1);
    return program.Add(
        {.kind = Instruction::Kind::kLoad, .dtype = DType::kF32, .index = position, .number = -1});
  };
  ScalarizeValues(region, {{value, {}}}, program, {epilogue.sums, read, kMaxWindowReduction});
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

// Tries the shapes that the sink's size allows, until its program stays within a window.
Sink FitSink(const Region& region, Sink sink, ConvEpilogue alone) {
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
      try {
        alone.Scalarize(region, {1, 1, 1, 1}, {0, 1 << 24, 1 << 16, 1 << 8, 1});
        return sink;
      } catch (const Refusal&) {
        continue;
      }
    }
  }
  throw Refusal("it needs windows of the convolution that overlap, or are padded");
}

bool StoresChannelsLast(const Sink& sink, const ConvEpilogue& epilogue) {
  const Box sizes = epilogue.SizesOf(sink);
  if (sink.total != nullptr || sizes[0] == 1) return false;
  ScalarProgram program;
  const Index second_channel = Position({}, {Index{1, {}}}, sizes, sink.channels_last);
  return sink.stored.Place(second_channel, program).constant == 1;
}

}  // namespace

bool IsTotal(const Node& node) {
  if (node.op == Op::kComposite) return node.attributes.text == kSpread;
  if (!IsReduce(node.op) || node.op == Op::kReduceProd || node.result()->type.elements() == 0 ||
      Widened(node.result()->dtype()) != DType::kF32) {
    return false;
  }
  const IndexMap reduced = SplitAxes(node.operands[0]->type.sizes(), node.attributes.axes).reduced;
  return reduced.extent() > kMaxWindowReduction && reduced.axes.size() == 1 &&
         reduced.axes[0].stride == 1;
}

ConvEpilogue ConvEpilogue::Of(const Region& region, const Node& conv, const PatchLayout& layout) {
  ConvEpilogue epilogue{.sums = conv.result(),
                        .batch = layout.batch,
                        .sizes = {layout.groups * layout.output_channels, layout.axes[0].output,
                                  layout.axes[1].output, layout.axes[2].output}};
  int reductions = 0;
  for (const Node* node : region.nodes) {
    reductions += IsReduce(node->op) && !IsTotal(*node) ? 1 : 0;
    const auto is_inside = [&](const Node* user) {
      return std::ranges::count(region.nodes, user) > 0;
    };
    if (IsTotal(*node) && std::ranges::any_of(node->result()->users, is_inside))
      throw Refusal("it needs a reduction over many tiles to be finished");
  }
  for (const Value* output : region.outputs) {
    Sink sink{Permuted::Of(region, output)};
    if (IsTotal(*output->producer)) sink = {{output->producer->operands[0]}, output->producer};
    const Box own = FirstWindow(region, sink.stored.source, epilogue);
    std::ranges::transform(epilogue.window, own, epilogue.window.begin(),
                           std::lcm<int64_t, int64_t>);
    epilogue.sinks.push_back(std::move(sink));
  }
  if (Volume(epilogue.window) > kMaxWindow || layout.output_channels % epilogue.window[0] != 0 ||
      !std::ranges::equal(epilogue.window, epilogue.sizes, std::less_equal<>())) {
    throw Refusal(absl::StrCat("a thread takes at most ", kMaxWindow,
                               " sums of a convolution, all of one group"));
  }
  // A softmax would subtract it from values that were rounded since, and might then overflow.
  const auto is_extreme = [](const Sink& sink) {
    return sink.total != nullptr &&
           (sink.total->op == Op::kReduceMax || sink.total->op == Op::kReduceMin);
  };
  if (std::ranges::any_of(epilogue.sinks, is_extreme) &&
      !std::ranges::all_of(epilogue.sinks, &Sink::total))
    throw Refusal("a maximum or minimum over many tiles is taken only if nothing else is stored");
  for (Sink& sink : epilogue.sinks) {
    sink = FitSink(region, sink, epilogue);
    epilogue.stores_channels_last |= StoresChannelsLast(sink, epilogue);
    if (Volume(sink.per_window) > 1 || reductions > 1) epilogue.held = Volume(epilogue.window);
  }
  // The threads of a total lie side by side in a warp.
  epilogue.stores_channels_last &= !epilogue.has_totals();
  epilogue.instructions =
      CountWork(epilogue.Scalarize(region, {1, 1, 1, 1}, {0, 1 << 24, 1 << 16, 1 << 8, 1})).per_row;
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
  ScalarProgram program;
  const Index image = program.Variable("image", batch, Varies::kWithExtent);
  const Index in_tile_image = program.Variable("in_tile_image", batch, Varies::kWithinBlock);
  Index staged = in_tile_image * strides[0];
  Box box;
  BoxIndex number, corner, in_tile;
  for (int axis = 0; axis < 4; ++axis) {
    const std::string name(1, "cdhw"[axis]);
    const int64_t count = windows(axis) / repeats[axis];
    box[axis] = window[axis] * repeats[axis];
    number[axis] = program.Variable(name, count, Varies::kWithinBlock);
    corner[axis] = number[axis] * box[axis];
    in_tile[axis] = program.Variable("in_tile_" + name, count, Varies::kWithinBlock);
    staged = staged + in_tile[axis] * (box[axis] * strides[axis + 1]);
  }
  const Index first = Position(image, corner, sizes, false);
  const auto read = [&](const Index& position) {
    const Index offset = position + first * -1;
    const Box at = Coordinates(offset.constant, sizes);
    if (!offset.terms.empty() || offset.constant < 0 || !std::ranges::equal(at, box, std::less<>()))
      throw Refusal("it reads beyond its window");
    return program.Add({.kind = Instruction::Kind::kLoad,
                        .dtype = DType::kF32,
                        .index = staged + std::inner_product(at.begin(), at.end(),
                                                             strides.begin() + 1, int64_t{0}),
                        .number = std::ssize(region.inputs)});
  };

  std::vector<Element> elements;
  std::vector<Box> shares;
  for (const Sink& sink : sinks) {
    Box& share = shares.emplace_back();
    std::ranges::transform(sink.per_window, repeats, share.begin(), std::multiplies<>());
    for (int64_t i = 0; i < Volume(share); ++i) {
      BoxIndex at;
      for (int axis = 0; axis < 4; ++axis)
        at[axis] = number[axis] * share[axis] + Coordinates(i, share)[axis];
      elements.push_back(
          {sink.stored.source, Position(image, at, SizesOf(sink), sink.channels_last)});
    }
  }
  const std::vector<Scalar> values =
      ScalarizeValues(region, elements, program, {sums, read, kMaxWindowReduction});

  const auto among_runs = [&](const Sink& sink, const Box& share, const Box& offset) {
    const Box own = SizesOf(sink);
    BoxIndex start, local;
    for (int axis = 0; axis < 4; ++axis) {
      start[axis] = number[axis] * share[axis] + offset[axis];
      local[axis] = in_tile[axis] * share[axis] + offset[axis];
    }
    start[3] = collected.joins_rows
                   ? Index{}
                   : program.Variable("first_w", own[3], Varies::kWithinBlock) * share[3];
    if (collected.joins_rows)
      start[2] = program.Variable("first_h", own[2], Varies::kWithinBlock) * share[2];
    Index run =
        (in_tile_image + offset[0] * collected.extents[0]) * collected.extents[1] + local[1];
    if (!collected.joins_rows) run = run * collected.extents[2] + local[2];
    const Index in_sector = program.Remainder(Position(image, start, own, false),
                                              32 / ByteWidth(sink.stored.source->dtype()));
    return run * collected.pitch + in_sector + local[2] * (collected.joins_rows ? own[3] : 0) +
           local[3];
  };

  int64_t next = 0;
  for (size_t i = 0; i < sinks.size(); ++i) {
    const DType dtype = sinks[i].stored.source->dtype();
    const int64_t per_channel = Volume(shares[i]) / shares[i][0];
    for (int64_t channel = 0; channel < shares[i][0]; ++channel, next += per_channel) {
      if (sinks[i].total != nullptr) {
        program.HandOver(absl::StrCat("total", i, "[", channel, "]"), DType::kF32,
                         {values.begin() + next, values.begin() + next + per_channel});
        continue;
      }
      for (int64_t j = 0; j < per_channel; ++j) {
        program.Store(
            i, dtype, values[next + j],
            std::cmp_equal(i, collected.sink)
                ? among_runs(sinks[i], shares[i], Coordinates(channel * per_channel + j, shares[i]))
                : sinks[i].stored.Place(elements[next + j].position, program));
      }
    }
  }
  return program;
}

}  // namespace opf
