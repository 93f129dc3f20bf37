// Chains of layers on images that have their channels last.
#pragma once

#include <string>
#include <vector>

#include "harness/oracle.h"

namespace opf {

// A pointwise and a depthwise convolution, each with a bias and an activation.
struct ExpandedLayer {
  std::string dtype = "f16";
  Ints image;  // Its sizes in front of the channels.
  int64_t in, channels, taps = 3, stride = 1, dilation = 1;
  bool is_padded = true;
  // A factor for each pixel, computed taps, and a residual and a second output at the end.
  bool has_extras = false;
  int64_t projected = 0;  // By one more pointwise convolution. Without `in`, that is the only one.

  Case ToCase() const;
};

// A GroupNorm between two pointwise convolutions.
Case NormedGroups(const std::string& dtype, int side, int channels, int groups);
// A norm over `axes`, which returns its variances too.
Case NormOver(const Ints& sizes, const Ints& axes);
// An image becomes tokens, whose residual sums and norms lie between two swaps of their axes.
Case MixedTokens();

// Half of a layer's channels go through a 3 x 3 convolution, and all are joined with its result.
Case CrossStageBlock(int side, int half, int stride_of_last);

std::vector<Case> DepthwiseCases();
std::vector<Case> ProjectedDepthwiseCases(bool large);
std::vector<Case> ChunkedNormCases();
std::vector<Case> LayoutCases();

}  // namespace opf
