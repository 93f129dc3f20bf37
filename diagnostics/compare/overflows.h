// The values that do not fit fp16, where `--precision fp16` rounds them for a matmul.
#pragma once

#include <string>
#include <vector>

#include "engine/inputs/inputs.h"

namespace opf {

struct Overflow {
  std::string value;  // Its ONNX name. Weights that a rewrite has changed have none.
  Origins source;     // Empty for an input or an initializer.
  double largest = 0;
  // The ONNX nodes to keep in fp32: the matmul that reads it, and the other one of an attention.
  std::vector<std::string> matmuls;
};

// In the order of the graph. `imported` is evaluated in fp32 on the CPU, so one overflow hides no
// later one. `compiled` is its fused graph under these options.
std::vector<Overflow> FindOverflows(Graph imported, const Graph& compiled, const Options& options,
                                    const std::vector<TensorView>& inputs);

}  // namespace opf
