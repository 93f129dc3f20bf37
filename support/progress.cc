#include "support/progress.h"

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
  const std::string line = absl::StrFormat("opfuse: %s, %d of %d", doing_, done_, steps_);
  width_ = line.size();
  absl::FPrintF(stderr, "\r%s", line);
}

}  // namespace opf
