#include "runtime/timing.h"

#include <algorithm>

namespace opf {
namespace {

constexpr int64_t kFlushBytes = int64_t{256} << 20;

}  // namespace

Stopwatch::Stopwatch(cudaStream_t stream)
    : stream_(stream),
      flush_(Allocate(kFlushBytes, "timing")),
      start_(MakeEvent()),
      end_(MakeEvent()) {}

double Stopwatch::OnceUs(const std::function<void()>& enqueue) {
  Check(cudaMemsetAsync(flush_.get(), 0, kFlushBytes, stream_), "flushing the cache");
  Check(cudaEventRecord(start_.get(), stream_), "timing");
  enqueue();
  Check(cudaEventRecord(end_.get(), stream_), "timing");
  Synchronize(stream_);
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, start_.get(), end_.get()), "timing");
  return milliseconds * 1e3;
}

std::vector<double> Stopwatch::MedianUs(const std::vector<std::function<void()>>& contenders,
                                        Repeats repeats) {
  std::vector<std::vector<double>> times(contenders.size());
  double spent = 0;
  const double budget = repeats.budget_us * static_cast<double>(contenders.size());
  for (int round = 0; round < repeats.least || (round < repeats.most && spent < budget); ++round) {
    for (size_t i = 0; i < contenders.size(); ++i)
      spent += times[i].emplace_back(OnceUs(contenders[i]));
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::ranges::sort(own);
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

}  // namespace opf
