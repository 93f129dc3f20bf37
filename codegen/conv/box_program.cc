#include "codegen/conv/box_program.h"

#include <algorithm>

#include "passes/fusion/early_fusion.h"

namespace opf {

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

Box ShareOfBox(Box per_window, const Box& repeats, const Box& sharers) {
  for (int axis = 0; axis < 4; ++axis)
    per_window[axis] = CeilDiv(per_window[axis] * repeats[axis], sharers[axis]);
  return per_window;
}

BoxProgram::BoxProgram(const ConvEpilogue& epilogue, const Box& repeats, const Box& sharers)
    : epilogue_(epilogue),
      repeats_(repeats),
      sharers_(sharers),
      box_(ShareOf(epilogue.window)),
      // Views drop an axis of one element, so a lone image must be no variable.
      image_(program_.Variable("image", epilogue.batch,
                               epilogue.batch == 1 ? Varies::kWithinBlock : Varies::kWithExtent)) {
  for (int axis = 0; axis < 4; ++axis) {
    const std::string name(1, "cdhw"[axis]);
    const int64_t count = epilogue.sizes[axis] / box_[axis];
    number_[axis] = program_.Variable(name, count, Varies::kWithinBlock);
    in_tile_[axis] = program_.Variable("in_tile_" + name, count, Varies::kWithinBlock);
  }
  first_sum_ = Position(image_, Within(number_, box_, {}), epilogue.sizes, false);
}

ScalarProgram BoxProgram::Build(const Region& region) && {
  std::vector<Element> elements;
  for (const ConvEpilogue::Sink& sink : epilogue_.sinks) {
    const Box share = ShareOf(sink.per_window);
    BoxIndex own_number = number_;
    // All sharers then have the one result.
    for (int axis = 0; axis < 4; ++axis) {
      if (sink.per_window[axis] < sharers_[axis]) own_number[axis] = {};
    }
    for (int64_t i = 0; i < Volume(share); ++i) {
      elements.push_back(
          {sink.stored.source, Position(image_, Within(own_number, share, Coordinates(i, share)),
                                        epilogue_.SizesOf(sink), sink.channels_last)});
    }
  }
  OnChip sums{epilogue_.sums, [&](const Index& position) { return ReadSum(region, position); },
              kLongestWindowReduction};
  for (int axis = 0; axis < 4; ++axis) {
    if (sharers_[axis] == 1) continue;
    sums.shared_length = epilogue_.window[axis];
    for (int64_t i = 0; i < box_[axis]; ++i)
      sums.own_steps.push_back({number_[axis] * box_[axis] + i});
  }
  const std::vector<Scalar> values = ScalarizeValues(region, elements, program_, sums);
  for (size_t output = 0, first = 0; output < epilogue_.sinks.size(); ++output) {
    const size_t count = Volume(ShareOf(epilogue_.sinks[output].per_window));
    if (epilogue_.sinks[output].given_by < 0) {
      Deliver(region, output, std::span(elements).subspan(first, count),
              std::span(values).subspan(first, count));
    }
    first += count;
  }
  return std::move(program_);
}

BoxIndex BoxProgram::Within(BoxIndex number, const Box& extents, const Box& offset) {
  for (int axis = 0; axis < 4; ++axis) number[axis] = number[axis] * extents[axis] + offset[axis];
  return number;
}

Index BoxProgram::StoredPlace(const Region& region, size_t output, const Element& element) {
  return StoredAt(region, output, epilogue_.sinks[output].stored.Place(element.position, program_),
                  program_);
}

Scalar BoxProgram::ReadSum(const Region& region, const Index& position) {
  const Index offset = position + first_sum_ * -1;
  const Box at = Coordinates(offset.constant, epilogue_.sizes);
  if (!offset.terms.empty() || offset.constant < 0 || !std::ranges::equal(at, box_, std::less<>()))
    return program_.Refuse(Refusal::Kind::kOtherThread, "it reads beyond its window");
  return Sum(region, at);
}

}  // namespace opf
