#include "ir/eval/primitives.h"

namespace opf {

// Each part is a plain convolution, whose result is a run of the columns.
Tensor EvaluatePartsGemm(const Tensor& image, const Tensor& filters, const attr::Parts& parts) {
  const Ints& sizes = image.sizes();
  const int64_t rank = std::ssize(parts.taps);
  const int64_t channels = sizes.back() / parts.groups;
  const int64_t columns = filters.sizes()[1] / parts.count;
  const int64_t pixels = Product(std::span(sizes).subspan(1, rank));
  const int64_t taps = Product(parts.taps);
  const int64_t windows = Product(parts.counts);
  const auto spatial = [](Ints leading, const Ints& rest) {
    leading.insert(leading.end(), rest.begin(), rest.end());
    return leading;
  };
  ConvShape shape{.batch = sizes[0],
                  .wide_channels = channels,
                  .narrow_channels = columns,
                  .wide = {sizes.begin() + 1, sizes.end() - 1},
                  .narrow = parts.counts,
                  .kernel = parts.taps,
                  .strides = parts.strides,
                  .dilations = parts.dilations,
                  .pads = parts.pads};
  std::vector<Tensor> runs;
  for (int64_t part = 0; part < parts.count; ++part) {
    for (int64_t axis = 0; axis < rank; ++axis)
      shape.pads[axis] = parts.pads[axis] - parts.IsLate(part, axis);
    const Tensor own =
        Pick(image,
             {part % parts.groups * channels,
              {{sizes[0], pixels * sizes.back()}, {channels, 1}, {pixels, sizes.back()}}},
             spatial({sizes[0], channels}, shape.wide));
    const Tensor weights = Pick(filters,
                                {part * columns * taps * channels,
                                 {{columns, taps * channels}, {channels, 1}, {taps, channels}}},
                                spatial({columns, channels}, parts.taps));
    const Tensor sums = EvaluateConv(
        shape, own, weights, {DType::kF32, ToShape(spatial({sizes[0], columns}, parts.counts))});
    runs.push_back(Pick(sums,
                        {.axes = {{sizes[0], columns * windows}, {windows, 1}, {columns, windows}}},
                        {1, sizes[0] * windows, columns}));
  }
  return EvaluateConcat(runs, 2, {1, sizes[0] * windows, filters.sizes()[1]});
}

}  // namespace opf
