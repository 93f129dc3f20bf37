#include "runtime/libraries/workspace.h"

#include <algorithm>

namespace opf {

std::shared_ptr<void> LibraryWorkspace::Of(int64_t bytes) {
  if (bytes == 0) return nullptr;
  std::shared_ptr<void> workspace = largest_.lock();
  if (workspace && bytes <= largest_bytes_) return workspace;
  // Many algorithms need nearly the same, and with a little to spare they share one.
  const int64_t grown = std::max(bytes, std::min(GrownSize(bytes), most_bytes_));
  largest_ = workspace = memory_.Allocate(grown, "a library's workspace");
  largest_bytes_ = grown;
  return workspace;
}

}  // namespace opf
