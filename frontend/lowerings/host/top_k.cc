#include <algorithm>
#include <cmath>

#include "frontend/lowerings/host/steps.h"

namespace opf {
namespace {

template <class Lane>
bool IsLarger(Lane a, Lane b) {
  return a > b || (std::isnan(a) && !std::isnan(b));
}

}  // namespace

Tensor TopPositions(const Tensor& data, int64_t k, bool largest) {
  Ints sizes = data.sizes();
  const int64_t length = std::exchange(sizes.back(), k);
  Tensor result(DType::kI64, sizes);
  WithLane(data.dtype(), [&]<class Lane>(Lane) {
    std::vector<Lane> values(length);
    const auto comes_first = [&](int64_t a, int64_t b) {
      if (IsLarger(values[a], values[b])) return largest;
      return IsLarger(values[b], values[a]) ? !largest : a < b;
    };
    for (int64_t row = 0; row * k < result.elements(); ++row) {
      data.Read<Lane>(row * length, values);
      Ints order = Range(0, length);
      std::ranges::partial_sort(order, order.begin() + k, comes_first);
      result.Write<int64_t>(row * k, std::span(order).first(k));
    }
  });
  return result;
}

}  // namespace opf
