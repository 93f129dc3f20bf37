// Scales, biases and BatchNorm as one affine map with a number for each channel.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "ir/graph/builder.h"

namespace opf {

// x * scale + shift
struct ChannelMap {
  std::vector<double> scale, shift;
  // The largest number that was added to x, in its units, with another step still to come.
  std::vector<double> offset;

  static ChannelMap Scale(std::vector<double> scale);
  static ChannelMap Shift(std::vector<double> shift);
  static ChannelMap Identity(int64_t channels) { return Scale(std::vector(channels, 1.0)); }

  ChannelMap Then(const ChannelMap& next) const;
  bool scales() const { return std::ranges::count(scale, 1) != std::ssize(scale); }
  bool shifts() const { return std::ranges::count(shift, 0) != std::ssize(shift); }
};

// The numbers of a constant that varies along `axis` of `result` at most.
std::optional<std::vector<double>> AlongChannels(const Value* constant, const Type& result,
                                                 int axis);

// The operand that is not a constant, if `node` might be affine in it.
Value* AffineOperand(const Node& node);

struct AffineNode {
  Value* x;
  ChannelMap map;
  // Whether x is known not to be large beside its spread, so that no sum of it cancels.
  bool is_centered;
};
// `axis` is that of the channels.
std::optional<AffineNode> AsAffine(Builder& builder, const Node& node, int axis);

}  // namespace opf
