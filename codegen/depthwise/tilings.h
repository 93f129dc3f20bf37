// The tiles that are worth trying for a depthwise convolution with pointwise ones in one kernel.
// kernels/matmul/depthwise.cuh says what their numbers mean.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ir/graph/convolution.h"
#include "ir/target/device_description.h"

namespace opf {

struct DepthwiseProblem {
  ConvShape conv;  // The depthwise one, with two axes.
  int64_t depth = 0, projected = 0;
  int activation_instructions = 0, finish_instructions = 0,
      projection_instructions = 0;  // For each element.
};

struct DepthwiseTiling {
  int64_t columns = 0, threads = 0;
  std::array<int64_t, 2> outputs = {}, strip = {};
  // The rest follows from the above.
  std::array<int64_t, 2> tiles = {};
  int64_t shared_bytes = 0, resident_blocks = 0, blocks = 0;
  double time_us = 0;

  std::string ToString(const DepthwiseProblem& problem) const;
};

// The fastest by the cost model come first. None if no tile fits.
std::vector<DepthwiseTiling> ChooseDepthwiseTilings(const DepthwiseProblem& problem,
                                                    const DeviceDescription& device);

}  // namespace opf
