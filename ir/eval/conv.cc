// Each sample is one matmul with a matrix of windows: [groups, channels x taps, positions].
#include <cstring>

#include "ir/eval/primitives.h"
#include "support/parallel.h"

namespace opf {
namespace {

constexpr int64_t kOutside = -1;

// For each tap and each narrow position, the wide position where they meet.
Ints MeetingPoints(const ConvShape& shape) {
  Ints points = {0};
  int64_t taps = 1;
  for (size_t axis = 0; axis < shape.wide.size(); ++axis) {
    const int64_t positions = std::ssize(points) / taps;
    Ints extended;
    extended.reserve(points.size() * shape.kernel[axis] * shape.narrow[axis]);
    for (int64_t tap = 0; tap < taps * shape.kernel[axis]; ++tap) {
      const int64_t shift = tap % shape.kernel[axis] * shape.dilations[axis] - shape.pads[axis];
      for (const int64_t outer :
           std::span(points).subspan(tap / shape.kernel[axis] * positions, positions)) {
        for (int64_t position = 0; position < shape.narrow[axis]; ++position) {
          const int64_t index = position * shape.strides[axis] + shift;
          const bool inside = outer != kOutside && index >= 0 && index < shape.wide[axis];
          extended.push_back(inside ? outer * shape.wide[axis] + index : kOutside);
        }
      }
    }
    points = std::move(extended);
    taps *= shape.kernel[axis];
  }
  return points;
}

template <class Scalar>
void ConvolveSample(const ConvShape& shape, const Ints& points, const Tensor& weights,
                    const Scalar* x, Scalar* y) {
  const DType dtype = weights.dtype();
  const int64_t image = Product(shape.wide);
  const int64_t positions = Product(shape.narrow);
  const Ints windows_sizes = {shape.groups, weights.sizes()[2], positions};
  const Ints narrow_sizes = {shape.groups, weights.sizes()[1], positions};
  if (shape.transposed) {
    const Tensor windows = EvaluateMatMul({weights, Tensor::CopyOf(dtype, narrow_sizes, x)},
                                          {.transpose_a = true}, {dtype, ToShape(windows_sizes)});
    const auto* next = reinterpret_cast<const Scalar*>(windows.data());
    std::fill_n(y, shape.wide_channels * image, Scalar{0});
    for (int64_t channel = 0; channel < shape.wide_channels; ++channel, y += image) {
      for (const int64_t point : points) {
        if (point != kOutside) y[point] += *next;
        ++next;
      }
    }
    return;
  }
  Tensor windows(dtype, windows_sizes);
  auto* next = reinterpret_cast<Scalar*>(windows.mutable_data());
  for (int64_t channel = 0; channel < shape.wide_channels; ++channel, x += image) {
    for (const int64_t point : points) *next++ = point == kOutside ? Scalar{0} : x[point];
  }
  const Tensor sums = EvaluateMatMul({weights, windows}, {}, {dtype, ToShape(narrow_sizes)});
  std::memcpy(y, sums.data(), sums.bytes());
}

template <class Scalar>
Tensor Convolve(const ConvShape& shape, const Tensor& x, const Tensor& weights, const Ints& sizes) {
  const Ints points = MeetingPoints(shape);
  const Tensor matrices =
      weights.Reshaped({shape.groups, shape.narrow_channels / shape.groups,
                        shape.wide_channels / shape.groups * Product(shape.kernel)});
  Tensor result(x.dtype(), sizes);
  ParallelFor(shape.batch, [&](int64_t sample) {
    ConvolveSample(
        shape, points, matrices,
        reinterpret_cast<const Scalar*>(x.data()) + sample * (x.elements() / shape.batch),
        reinterpret_cast<Scalar*>(result.mutable_data()) +
            sample * (result.elements() / shape.batch));
  });
  return result;
}

}  // namespace

Tensor EvaluateConv(const ConvShape& shape, const Tensor& x, const Tensor& weights,
                    const Type& type) {
  return WithMatMulScalar(type.dtype, [&]<class Scalar>(Scalar, DType wide) {
    return Convolve<Scalar>(shape, x.As(wide), weights.As(wide), type.sizes()).As(type.dtype);
  });
}

}  // namespace opf
