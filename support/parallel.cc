#include "support/parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "support/interrupt.h"

namespace opf {

int64_t CountCores() {
  static const int64_t kCores = std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, 16);
  return kCores;
}

void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    const absl::Cleanup stop_the_others = [&] { next = count; };
    for (int64_t index = next++; index < count; index = next++) {
      ThrowIfInterrupted();
      task(index);
    }
  };
  std::vector<std::future<void>> helpers;
  for (int64_t i = 1; i < std::min(count, CountCores()); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace opf
