#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ir/eval/primitives.h"
#include "support/error.h"

namespace opf {
namespace {

struct Tap {
  int64_t index = 0;
  double weight = 0;
};
using Sample = std::array<Tap, 2>;
using Bin = std::vector<Sample>;

Sample SampleAt(double position, int64_t size) {
  if (position < -1 || position > static_cast<double>(size)) return {};
  position = std::clamp(position, 0.0, static_cast<double>(size - 1));
  const auto low = static_cast<int64_t>(position);
  const double fraction = position - static_cast<double>(low);
  return {Tap{low, 1 - fraction}, Tap{std::min(low + 1, size - 1), fraction}};
}

// Cuts one side of a box into `count` bins, on an axis of `size` pixels.
std::vector<Bin> Bins(double from, double to, int64_t count, int64_t size,
                      const attr::RoiAlign& options) {
  const double start = from * options.scale - (options.half_pixel ? 0.5 : 0);
  const double length = (to - from) * options.scale;
  const double step =
      (options.half_pixel ? length : std::max(length, 1.0)) / static_cast<double>(count);
  const double samples =
      options.samples > 0 ? static_cast<double>(options.samples) : std::ceil(step);
  if (!std::isfinite(start + step) || samples > attr::RoiAlign::kMostSamples) {
    throw InvalidInput("the box from ", from, " to ", to, " is too large to sample");
  }
  std::vector<Bin> bins(count);
  for (int64_t bin = 0; bin < count; ++bin) {
    for (int i = 0; i < samples; ++i) {
      const double offset = static_cast<double>(bin) + (i + 0.5) / samples;
      bins[bin].push_back(SampleAt(start + offset * step, size));
    }
  }
  return bins;
}

// ONNX's maximum is over the weighted corners of each sample, not over their sums.
double PoolBin(const double* plane, int64_t width, const Bin& rows, const Bin& columns,
               bool average) {
  if (rows.empty() || columns.empty()) return 0;
  double sum = 0;
  double largest = -std::numeric_limits<double>::infinity();
  for (const Sample& row : rows) {
    for (const Sample& column : columns) {
      for (int corner = 0; corner < 4; ++corner) {
        const Tap& y = row[corner / 2];
        const Tap& x = column[corner % 2];
        const double term = y.weight * x.weight * plane[y.index * width + x.index];
        sum += term;
        largest = std::max(largest, term);
      }
    }
  }
  return average ? sum / static_cast<double>(rows.size() * columns.size()) : largest;
}

}  // namespace

Tensor EvaluateRoiAlign(const std::vector<Tensor>& operands, const attr::RoiAlign& options,
                        const Ints& sizes) {
  const Tensor& images = operands[0];
  const Tensor& boxes = operands[1];
  const int64_t channels = images.sizes()[1];
  const int64_t height = images.sizes()[2];
  const int64_t width = images.sizes()[3];
  const std::vector<double> pixels = images.ToVector<double>();
  Tensor result(images.dtype(), sizes);
  int64_t written = 0;
  for (int64_t i = 0; i < boxes.sizes()[0]; ++i) {
    const auto image = operands[2].At<int64_t>(i);
    if (image < 0 || image >= images.sizes()[0] || height * width == 0) {
      throw InvalidInput("the batch index ", image, " is out of range for ", images.type());
    }
    std::array<double, 4> box{};
    boxes.Read<double>(4 * i, box);
    const std::vector<Bin> rows = Bins(box[1], box[3], sizes[2], height, options);
    const std::vector<Bin> columns = Bins(box[0], box[2], sizes[3], width, options);
    for (int64_t channel = 0; channel < channels; ++channel) {
      const double* plane = &pixels[(image * channels + channel) * height * width];
      for (const Bin& row : rows) {
        for (const Bin& column : columns) {
          const double value = PoolBin(plane, width, row, column, options.average);
          result.Write<double>(written++, {&value, 1});
        }
      }
    }
  }
  return result;
}

}  // namespace opf
