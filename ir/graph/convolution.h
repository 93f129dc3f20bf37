// The sizes of a Conv or a ConvTranspose, which mirror each other. Both relate a `wide` image to a
// `narrow` one: narrow position p and kernel tap k meet at the wide position
//   p * stride + k * dilation - pad.
// Conv reads there, with zero outside the image, and ConvTranspose adds there.
#pragma once

#include <string>

#include "ir/graph/graph.h"

namespace opf {

struct ConvShape {
  bool transposed = false;
  int64_t batch = 0, groups = 1;
  int64_t wide_channels = 0, narrow_channels = 0;
  // One for each spatial axis. The weights are [narrow_channels, wide_channels / groups,
  // kernel...].
  Ints wide, narrow, kernel, strides, dilations, pads;

  static ConvShape Of(Op op, const attr::Conv& attributes, const Ints& x, const Ints& weights,
                      const Ints& result);
  static ConvShape Of(const Node& node);

  int64_t span(size_t axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
  // Of one group.
  int64_t input_channels() const { return (transposed ? narrow_channels : wide_channels) / groups; }
  int64_t output_channels() const {
    return (transposed ? wide_channels : narrow_channels) / groups;
  }
  // Whether the same pad at both ends of each axis gives these sizes.
  bool is_symmetric() const;
  double flops() const;
  std::string ToString() const;
};

inline bool IsConv(Op op) { return op == Op::kConv || op == Op::kConvTranspose; }

// A convolution with no sums over channels and few taps. It is bound by memory, so a thread does
// all of its taps, and shares their loads between neighbouring results.
bool IsShortDepthwise(const Node& node);

// One whose weights have been packed for tensor cores.
inline bool IsPackedConv(const Node& node) { return IsConv(node.op) && node.operands.size() > 2; }

}  // namespace opf
