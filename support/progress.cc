#include "support/progress.h"

#include <algorithm>
#include "absl/strings/str_format.h"

namespace opf {

Progress::~Progress() {
  if (width_ > 0) absl::FPrintF(stderr, "\r%s\r", std::string(width_, ' '));
}

void Progress::Advance() {
  const std::scoped_lock lock(mutex_);
  ++done_;
  if (!is_shown_ || Clock::now() < next_) return;
  next_ = Clock::now() + kInterval;
  constexpr int kBarWidth = 20;
  const std::string bar(kBarWidth * std::min(done_, steps_) / std::max<int64_t>(steps_, 1), '#');
  const std::string line =
      absl::StrFormat("opfuse: %s [%-*s] %d of %d", doing_, kBarWidth, bar, done_, steps_);
  width_ = line.size();
  absl::FPrintF(stderr, "\r%s", line);
}

}  // namespace opf
