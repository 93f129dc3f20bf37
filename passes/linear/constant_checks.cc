#include "passes/linear/constant_checks.h"

#include <algorithm>
#include <cmath>

namespace opf {

double LargestMagnitude(const Tensor& tensor) {
  double largest = 0;
  std::vector<double> block;
  for (int64_t first = 0; first < tensor.elements(); first += kLaneBlock) {
    block.resize(std::min(kLaneBlock, tensor.elements() - first));
    tensor.Read<double>(first, block);
    for (const double number : block) {
      if (std::isnan(number)) return HUGE_VAL;
      largest = std::max(largest, std::abs(number));
    }
  }
  return largest;
}

const Tensor* ConstantBehindViews(const Value* value) {
  while (IsView(value->producer->op) || value->producer->op == Op::kConvert)
    value = value->producer->operands[0];
  return value->constant();
}

bool IsLargeBias(double bias, double gain) {
  constexpr double kLargestOrdinaryBias = 64;
  return std::abs(bias) * std::max(1.0, std::abs(gain)) > kLargestOrdinaryBias;
}

}  // namespace opf
