#include "codegen/quantized/folded_pixels.h"

#include <numeric>

#include "codegen/matmul/im2col.h"
#include "codegen/matmul/problem.h"

namespace opf {

PixelFolding PixelFolding::For(const ConvShape& conv) {
  // A pointwise layer this narrow waits for memory, even with all those zeros.
  constexpr int64_t kMostPointwiseWeights = 1 << 16;
  // With more, fp16 tensor cores are faster.
  constexpr int64_t kMostWindowGrowth = 2;
  const int64_t in = conv.wide_channels;
  const int64_t out = conv.narrow_channels;
  if (IsPointwise(conv)) {
    int64_t pixels = 1;
    while (std::min(in, out) * pixels < kStepBytes && conv.wide[1] % (2 * pixels) == 0 &&
           4 * pixels * pixels * in * out <= kMostPointwiseWeights)
      pixels *= 2;
    return {pixels, pixels};
  }
  const int64_t inputs = kStepBytes / std::gcd(in, kStepBytes);
  const PixelFolding folding{inputs, inputs / std::gcd(inputs, conv.strides[1])};
  const bool gains = conv.wide[1] % inputs == 0 && conv.narrow[1] % folding.outputs == 0 &&
                     folding.Apply(conv).kernel[1] * inputs <= kMostWindowGrowth * conv.kernel[1];
  return gains ? folding : PixelFolding{};
}

ConvShape PixelFolding::Apply(const ConvShape& conv) const {
  if (inputs == 1) return conv;
  ConvShape folded = conv;
  folded.wide_channels *= inputs;
  folded.narrow_channels *= outputs;
  folded.wide[1] /= inputs;
  folded.narrow[1] /= outputs;
  folded.strides[1] = conv.strides[1] * outputs / inputs;
  folded.dilations[1] = 1;
  folded.pads[1] = CeilDiv(conv.pads[1], inputs);
  const int64_t lead = folded.pads[1] * inputs - conv.pads[1];
  folded.kernel[1] = CeilDiv(lead + (outputs - 1) * conv.strides[1] + conv.span(1), inputs);
  return folded;
}

Expr PixelFolding::Filters(Expr filters, const ConvShape& conv) const {
  if (inputs == 1) return filters;
  const ConvShape folded = Apply(conv);
  const int64_t lead = folded.pads[1] * inputs - conv.pads[1];
  const int64_t no_tap = conv.kernel[1];
  Ints taps;
  for (int64_t output = 0; output < outputs; ++output) {
    for (int64_t pixel = 0; pixel < folded.kernel[1] * inputs; ++pixel) {
      const int64_t offset = pixel - lead - output * conv.strides[1];
      const bool is_read = offset >= 0 && offset < conv.span(1) && offset % conv.dilations[1] == 0;
      taps.push_back(is_read ? offset / conv.dilations[1] : no_tap);
    }
  }
  const Tensor table = Tensor::Of(DType::kI64, {outputs, folded.kernel[1], inputs}, taps);
  const Expr spread = Take(Pad(filters, Shape(4, 0), {0, 0, 0, 1}, filters.Literal(0)),
                           {filters.builder().Constant(table)}, 3);
  return Reshape(
      Transpose(spread, {3, 0, 5, 1, 2, 4}),
      {folded.narrow_channels, folded.wide_channels, folded.kernel[0], folded.kernel[1]});
}

}  // namespace opf
