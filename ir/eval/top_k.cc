#include <algorithm>
#include <cmath>

#include "ir/eval/primitives.h"

namespace opf {
namespace {

template <class Lane>
bool IsLarger(Lane a, Lane b) {
  return a > b || (std::isnan(a) && !std::isnan(b));
}

}  // namespace

Tensor EvaluateTopK(const std::vector<Tensor>& operands, const attr::TopK& attributes,
                    const Ints& sizes) {
  const Tensor& data = operands[0];
  const int64_t length = data.sizes().back();
  const int64_t count = operands.back().sizes().back();
  const int64_t run = attributes.run > 0 ? attributes.run : count;
  const int64_t kept = attributes.run > 0 ? attributes.kept : sizes.back();
  Ints best;
  WithLane(data.dtype(), [&]<class Lane>(Lane) {
    std::vector<Lane> values(length);
    const auto comes_first = [&](int64_t a, int64_t b) {
      if (IsLarger(values[a], values[b])) return attributes.largest;
      return IsLarger(values[b], values[a]) ? !attributes.largest : a < b;
    };
    for (int64_t row = 0; row * length < data.elements(); ++row) {
      data.Read<Lane>(row * length, values);
      Ints candidates = Range(0, count);
      if (operands.size() > 1) operands[1].Read<int64_t>(row * count, candidates);
      for (int64_t first = 0; first < count; first += run) {
        const auto own = std::span(candidates).subspan(first, std::min(run, count - first));
        const auto last = own.begin() + std::min(kept, std::ssize(own));
        std::ranges::partial_sort(own, last, comes_first);
        best.insert(best.end(), own.begin(), last);
      }
    }
  });
  return Tensor::Of(DType::kI64, sizes, best);
}

}  // namespace opf
