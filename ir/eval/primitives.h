// The evaluator's families of primitives.
#pragma once

#include <cmath>
#include <vector>

#include "ir/graph/convolution.h"
#include "ir/graph/graph.h"
#include "ir/sizes/index_map.h"

namespace opf {

Tensor EvaluateElementwise(Op op, const std::vector<Tensor>& operands, const Type& type);

// The elements of `source` that `map` picks, as a tensor of `sizes`.
Tensor Pick(const Tensor& source, const IndexMap& map, const Ints& sizes);
Tensor EvaluateConcat(const std::vector<Tensor>& parts, int64_t axis, const Ints& sizes);
Tensor EvaluatePad(const Tensor& data, const Tensor& fill, const Ints& before, const Ints& sizes);
Tensor EvaluateTake(const std::vector<Tensor>& operands, int64_t first_axis, const Ints& sizes);

Tensor EvaluateTopK(const std::vector<Tensor>& operands, const attr::TopK& attributes,
                    const Ints& sizes);
Tensor EvaluateNonZero(const Tensor& mask, const attr::NonZero& attributes, int64_t count);
Tensor EvaluateSuppress(const Tensor& boxes, const Tensor& scores, const attr::Suppress& rule,
                        const Ints& sizes);
Tensor EvaluateUnpack(std::span<const Tensor> operands, const Type& type);
Tensor EvaluatePackedMatMul(const std::vector<Tensor>& operands, const Type& type);
Tensor EvaluateRoiAlign(const std::vector<Tensor>& operands, const attr::RoiAlign& options,
                        const Ints& sizes);
Tensor EvaluateScatter(Op op, const Tensor& data, const Tensor& rows, const Tensor& updates);

Tensor EvaluateRowStatistics(const Tensor& x, const attr::Norm& norm, const Ints& sizes);
Tensor EvaluateStandardized(const Tensor& x, const Tensor& statistics);

Tensor EvaluateReduce(Op op, const Tensor& data, const Ints& axes, const Ints& sizes);
Tensor EvaluateMatMul(const std::vector<Tensor>& operands, const attr::MatMul& attributes,
                      const Type& type);

Tensor EvaluateConv(const ConvShape& shape, const Tensor& x, const Tensor& weights,
                    const Type& type);

Tensor EvaluatePartsGemm(const Tensor& image, const Tensor& filters, const attr::Parts& parts);

// Calls `visit` with a value of the type in which products of `dtype` are summed, and its DType.
// Integers wrap, so the low bits of an unsigned product are right for every integer type.
template <class Visitor>
Tensor WithMatMulScalar(DType dtype, const Visitor& visit) {
  if (dtype == DType::kF64) return visit(double{}, dtype);
  return IsFloat(dtype) ? visit(float{}, DType::kF32) : visit(uint64_t{}, DType::kU64);
}

// Max and Min propagate NaN.
template <class Lane>
Lane Larger(Lane a, Lane b) {
  return a > b || std::isnan(a) ? a : b;
}
template <class Lane>
Lane Smaller(Lane a, Lane b) {
  return a < b || std::isnan(a) ? a : b;
}

// Integers wrap, so they add and multiply as unsigned.
template <class Lane>
using Wrapping = std::conditional_t<std::is_integral_v<Lane>, uint64_t, Lane>;
template <class Lane>
Lane Sum(Lane a, Lane b) {
  return static_cast<Lane>(static_cast<Wrapping<Lane>>(a) + static_cast<Wrapping<Lane>>(b));
}
template <class Lane>
Lane Times(Lane a, Lane b) {
  return static_cast<Lane>(static_cast<Wrapping<Lane>>(a) * static_cast<Wrapping<Lane>>(b));
}

}  // namespace opf
