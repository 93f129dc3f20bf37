// The scratch memory that the launchers of one context's libraries use in turn. It goes with the
// last of them.
#pragma once

#include <memory>

#include "runtime/run_memory.h"

namespace opf {

class LibraryWorkspace {
 public:
  LibraryWorkspace(const RunMemory& memory, int64_t most_bytes)
      : memory_(memory), most_bytes_(most_bytes) {}

  int64_t most_bytes() const { return most_bytes_; }
  // Null for zero bytes.
  std::shared_ptr<void> Of(int64_t bytes);

 private:
  const RunMemory& memory_;
  int64_t most_bytes_;
  std::weak_ptr<void> largest_;
  int64_t largest_bytes_ = 0;
};

}  // namespace opf
