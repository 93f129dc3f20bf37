#include <algorithm>
#include <array>
#include <cmath>

#include "ir/eval/primitives.h"
#include "support/error.h"

namespace opf {
namespace {

// In fp32, as other runtimes compute, so that an overlap that equals the threshold stays equal.
class Box {
 public:
  Box(std::span<const double> numbers, bool centered) {
    for (size_t axis = 0; axis < 2; ++axis) {
      const auto a = static_cast<float>(numbers[axis]);
      const auto b = static_cast<float>(numbers[axis + 2]);
      low_[axis] = centered ? a - b / 2 : std::min(a, b);
      high_[axis] = centered ? a + b / 2 : std::max(a, b);
    }
  }

  float IntersectionOverUnion(const Box& other) const {
    float shared = 1;
    for (size_t axis = 0; axis < 2; ++axis) {
      shared *= std::max(
          std::min(high_[axis], other.high_[axis]) - std::max(low_[axis], other.low_[axis]), 0.0F);
    }
    return shared > 0 ? shared / (Area() + other.Area() - shared) : 0;
  }

 private:
  float Area() const { return (high_[0] - low_[0]) * (high_[1] - low_[1]); }

  std::array<float, 2> low_{}, high_{};
};

Ints SelectInClass(std::span<const Box> boxes, std::span<const double> scores,
                   const attr::Suppress& rule, int64_t most) {
  Ints candidates = Range(0, std::ssize(scores));
  std::erase_if(candidates, [&](int64_t i) {
    return std::isnan(scores[i]) || (rule.drops_low_scores && scores[i] <= rule.score_threshold);
  });
  std::ranges::stable_sort(candidates, std::greater(), [&](int64_t i) { return scores[i]; });
  Ints selected;
  for (const int64_t candidate : candidates) {
    if (std::ssize(selected) >= most) break;
    const auto suppresses = [&](int64_t better) {
      return boxes[candidate].IntersectionOverUnion(boxes[better]) > rule.iou_threshold;
    };
    if (std::ranges::none_of(selected, suppresses)) selected.push_back(candidate);
  }
  return selected;
}

}  // namespace

Tensor EvaluateNonZero(const Tensor& mask, const attr::NonZero& attributes, int64_t count) {
  const std::vector<int64_t> elements = mask.ToVector<int64_t>();
  Ints found;
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    if (elements[i] != 0) found.push_back(i);
  }
  const int64_t rank = std::ssize(mask.sizes());
  if (attributes.pads) found.resize(count);
  if (std::ssize(found) != count) {
    throw Unsupported("it found ", count, " elements and now finds ", found.size(),
                      ": its result changes with rounding");
  }
  Ints coordinates(rank * count);
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    for (int64_t i = 0; i < count; ++i) {
      coordinates[axis * count + i] = found[i] % mask.sizes()[axis];
      found[i] /= mask.sizes()[axis];
    }
  }
  return Tensor::Of(DType::kI64, {rank, count}, coordinates);
}

Tensor EvaluateSuppress(const Tensor& boxes, const Tensor& scores, const attr::Suppress& rule,
                        const Ints& sizes) {
  const std::vector<double> numbers = boxes.ToVector<double>();
  const std::vector<double> all_scores = scores.ToVector<double>();
  std::vector<Box> all_boxes;
  for (size_t i = 0; i < numbers.size(); i += 4) {
    all_boxes.emplace_back(std::span(numbers).subspan(i, 4), rule.centered);
  }
  const int64_t count = scores.sizes()[2];
  Tensor result(DType::kI64, sizes);
  for (int64_t row = 0; row < sizes[0] * sizes[1]; ++row) {
    Ints selected =
        SelectInClass(std::span(all_boxes).subspan(row / sizes[1] * count, count),
                      std::span(all_scores).subspan(row * count, count), rule, sizes[2]);
    selected.resize(sizes[2], -1);
    result.Write<int64_t>(row * sizes[2], selected);
  }
  return result;
}

}  // namespace opf
