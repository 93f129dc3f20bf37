#include "engine/runners/fp16_overflow.h"

#include <algorithm>
#include <cmath>

namespace opf {

Options InTf32(Options options) {
  options.passes.precision = Precision::kTf32;
  options.tune = options.async = false;
  return options;
}

bool HasFp16Infinity(const Tensor& tensor) {
  return tensor.dtype() == DType::kF16 &&
         std::ranges::any_of(tensor.ToVector<double>(), [](double x) { return std::isinf(x); });
}

}  // namespace opf
