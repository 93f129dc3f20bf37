#include "engine/runners/fp16_overflow.h"

#include <algorithm>
#include <cmath>

namespace opf {

Options InTf32(Options options) {
  options.passes.precision = Precision::kTf32;
  options.tune = options.async = false;
  return options;
}

void AddFp16Outputs(Graph& graph) {
  for (const Node& node : graph.nodes()) {
    for (Value* result : node.result_values()) {
      if (node.op != Op::kInput && result->dtype() == DType::kF16) graph.AddOutput(result);
    }
  }
}

bool HasFp16Infinity(const Tensor& tensor) {
  return tensor.dtype() == DType::kF16 &&
         std::ranges::any_of(tensor.ToVector<double>(), [](double x) { return std::isinf(x); });
}

}  // namespace opf
