#include "runtime/cuda/timing.h"

#include <algorithm>

#include "support/interrupt.h"

namespace opf {
namespace {

constexpr int64_t kFlushBytes = int64_t{256} << 20;

}  // namespace

Stopwatch::Stopwatch(cudaStream_t stream)
    : stream_(stream),
      flush_(Allocate(kFlushBytes, "timing")),
      start_(MakeEvent()),
      end_(MakeEvent()) {}

std::vector<double> Stopwatch::MedianUs(const std::vector<std::function<void()>>& contenders,
                                        Repeats repeats) {
  std::vector<Timed> timed;
  timed.reserve(contenders.size());
  for (const auto& enqueue : contenders) {
    timed.emplace_back([&] {
      Check(cudaEventRecord(start_.get(), stream_), "timing");
      enqueue();
      Check(cudaEventRecord(end_.get(), stream_), "timing");
      Synchronize(stream_);
      return std::vector{ElapsedUs(start_, end_)};
    });
  }
  std::vector<double> medians;
  for (const std::vector<double>& parts : MedianPartsUs(timed, repeats))
    medians.push_back(parts[0]);
  return medians;
}

std::vector<std::vector<double>> Stopwatch::MedianPartsUs(const std::vector<Timed>& contenders,
                                                          Repeats repeats) {
  std::vector<std::vector<std::vector<double>>> runs(contenders.size());
  double spent = 0;
  const double budget = repeats.budget_us * static_cast<double>(contenders.size());
  for (int round = 0; round < repeats.least || (round < repeats.most && spent < budget); ++round) {
    ThrowIfInterrupted();
    for (size_t i = 0; i < contenders.size(); ++i) {
      Check(cudaMemsetAsync(flush_.get(), 0, kFlushBytes, stream_), "flushing the cache");
      for (const double part : runs[i].emplace_back(contenders[i]())) spent += part;
    }
  }
  std::vector<std::vector<double>> medians;
  for (std::vector<std::vector<double>>& own : runs) {
    std::vector<double>& parts = medians.emplace_back();
    for (size_t part = 0; part < own[0].size(); ++part) {
      std::ranges::sort(own, {}, [&](const std::vector<double>& run) { return run[part]; });
      parts.push_back(own[own.size() / 2][part]);
    }
  }
  return medians;
}

}  // namespace opf
