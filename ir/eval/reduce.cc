#include <limits>
#include <numeric>

#include "ir/eval/evaluator.h"
#include "ir/eval/primitives.h"

namespace opf {
namespace {

template <class Lane>
Lane Fold(Op op, Lane start, const std::vector<Lane>& values) {
  const auto fold = [&](auto combine) {
    return std::accumulate(values.begin(), values.end(), start, combine);
  };
  switch (op) {
    case Op::kReduceSum: return fold([](Lane a, Lane b) { return Sum(a, b); });
    case Op::kReduceProd: return fold([](Lane a, Lane b) { return Times(a, b); });
    case Op::kReduceMax: return fold([](Lane a, Lane b) { return Larger(a, b); });
    default: return fold([](Lane a, Lane b) { return Smaller(a, b); });
  }
}

}  // namespace

Tensor ReduceIdentity(Op reduce, DType dtype) {
  if (reduce == Op::kReduceSum) return Tensor::Scalar(dtype, 0);
  if (reduce == Op::kReduceProd) return Tensor::Scalar(dtype, 1);
  const bool lowest = reduce == Op::kReduceMax;
  if (IsFloat(dtype)) {
    const double infinity = std::numeric_limits<double>::infinity();
    return Tensor::Scalar(dtype, lowest ? -infinity : infinity);
  }
  const uint64_t least = IsSigned(dtype) ? uint64_t{1} << (BitWidth(dtype) - 1) : 0;
  return Tensor::Of<uint64_t>(dtype, {}, {lowest ? least : ~least});
}

Tensor EvaluateReduce(Op op, const Tensor& data, const Ints& axes, const Ints& sizes) {
  auto [order, reduced] = SplitAxes(data.sizes(), axes);
  const int64_t rows = order.extent();
  const int64_t columns = reduced.extent();
  order.axes.insert(order.axes.end(), reduced.axes.begin(), reduced.axes.end());
  order = order.Coalesced();
  const Tensor matrix = order.axes.size() <= 1 ? data : Pick(data, order, {rows, columns});
  Tensor result(data.dtype(), sizes);
  WithLane(data.dtype(), [&]<class Lane>(Lane) {
    const auto identity = ReduceIdentity(op, data.dtype()).At<Lane>(0);
    std::vector<Lane> block;
    for (int64_t row = 0; row < rows; ++row) {
      Lane total = identity;
      for (int64_t first = 0; first < columns; first += kLaneBlock) {
        block.resize(std::min(kLaneBlock, columns - first));
        matrix.Read<Lane>(row * columns + first, block);
        total = Fold(op, total, block);
      }
      result.Write<Lane>(row, {&total, 1});
    }
  });
  return result;
}

}  // namespace opf
