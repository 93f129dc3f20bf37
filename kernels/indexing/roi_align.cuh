// A thread pools one bin of one channel. Positions are in fp64, since they decide which pixels
// count.
#pragma once

#include "indexing/block.cuh"

template <class T, class Coordinate, class Index>
struct RoiAlign {
  using Real = decltype(Widen(T{}));

  const T* images;
  const Coordinate* boxes;
  const i64* image_numbers;
  T* result;
  Index batch, channels, height, width, rows, columns;
  Index samples, most_samples;
  f64 scale;
  bool half_pixel, average;

  // One side of a bin.
  struct Side {
    f64 start, step, bin, samples;
    Index size;
  };
  struct Sample {
    Index indices[2];
    Real weights[2];
  };

  Side SideOf(const Coordinate* from, Index bin, Index bins, Index size) const {
    const f64 begin = Read(from), end = Read(from + 2);
    const f64 length = (end - begin) * scale;
    const f64 step = (!half_pixel && length < 1 ? 1 : length) / bins;
    return {begin * scale - (half_pixel ? 0.5 : 0), step, f64(bin),
            samples > 0 ? samples : ceil(step), size};
  }

  static Sample SampleOf(const Side& side, int number) {
    const f64 position = side.start + (side.bin + (number + 0.5) / side.samples) * side.step;
    if (position < -1 || position > side.size) return {};
    const f64 inside = Min(Max(position, 0.0), f64(side.size - 1));
    const Index low = inside;
    return {{low, low + 1 < side.size ? low + 1 : low},
            {Real(1 - (inside - low)), Real(inside - low)}};
  }

  // ONNX's maximum is over the weighted corners of each sample, not over their sums.
  Real Pool(const T* plane, const Side& vertical, const Side& horizontal) const {
    if (vertical.samples < 1 || horizontal.samples < 1) return 0;
    const int count_y = vertical.samples, count_x = horizontal.samples;
    f64 sum = 0;
    Real largest = BitCast<f32>(0xff800000);
    for (int j = 0; j < count_y; ++j) {
      const Sample y = SampleOf(vertical, j);
      Real of_row = 0;
      for (int i = 0; i < count_x; ++i) {
        const Sample x = SampleOf(horizontal, i);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          const Real term = y.weights[corner / 2] * x.weights[corner % 2] *
                            Read(plane + y.indices[corner / 2] * width + x.indices[corner % 2]);
          of_row += term;
          largest = largest < term ? term : largest;
        }
      }
      sum += of_row;
    }
    return average ? Real(sum / (count_y * count_x)) : largest;
  }

  template <int kThreads>
  void Run(Index elements, i64* fault) const {
    InGrid<kThreads>(elements, [&](Index i) {
      const Index plane = i / (rows * columns);
      const Index box = plane / channels;
      const i64 image = Read(image_numbers + box);
      const Side vertical = SideOf(boxes + 4 * box + 1, i / columns % rows, rows, height);
      const Side horizontal = SideOf(boxes + 4 * box, i % columns, columns, width);
      const auto is_sound = [&](const Side& side) {
        return isfinite(side.start + side.step) && side.samples <= most_samples;
      };
      Real value = 0;
      if (image < 0 || image >= batch) {
        *fault = batch;
      } else if (!is_sound(vertical) || !is_sound(horizontal)) {
        *fault = kHugeBoxFault;
      } else {
        value = Pool(images + (image * channels + plane % channels) * height * width, vertical,
                     horizontal);
      }
      Store(result + i, value);
    });
  }
};
