#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace opf {

// One line on stderr that counts the steps of long work, and is gone afterwards. Threads may share
// it.
class Progress {
 public:
  Progress(bool is_shown, std::string doing, int64_t steps)
      : is_shown_(is_shown), doing_(std::move(doing)), steps_(steps) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void Advance();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{200};

  bool is_shown_;
  std::string doing_;
  int64_t steps_, done_ = 0;
  size_t width_ = 0;  // Of the line so far.
  Clock::time_point next_ = Clock::now() + kInterval;
  std::mutex mutex_;
};

}  // namespace opf
