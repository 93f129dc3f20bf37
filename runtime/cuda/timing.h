#pragma once

#include <functional>
#include <vector>

#include "runtime/cuda/cuda.h"

namespace opf {

struct Repeats {
  int least = 7;
  int most = 25;
  double budget_us = 60e3;  // For each contender, once `least` are done.
};

// Times work by events, writing 256 MB before each run to flush the L2 cache.
class Stopwatch {
 public:
  explicit Stopwatch(cudaStream_t stream);

  // The median time of each contender. They take turns, so that a clock that drifts as the GPU
  // warms up favours none.
  std::vector<double> MedianUs(const std::vector<std::function<void()>>& contenders,
                               Repeats repeats = {});

  // The same for contenders that time the parts of a run themselves.
  using Timed = std::function<std::vector<double>()>;
  std::vector<std::vector<double>> MedianPartsUs(const std::vector<Timed>& contenders,
                                                 Repeats repeats = {});

 private:
  cudaStream_t stream_;
  DeviceMemory flush_;
  Event start_, end_;
};

}  // namespace opf
