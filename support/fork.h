// fork() copies one thread. In the child, what the others had locked stays locked, and what they
// were changing stays half changed. Nothing here makes a fork wait, since a compilation can take
// minutes.
#pragma once

#include <atomic>
#include <cstdint>

namespace opf {

// It is one more in a child than in its parent, and never 0.
uint32_t ForkGeneration();

// Keep one around work that changes shared state or may take a lock, even the one of a static
// variable's initialization: all but a run of a plan that is loaded.
class ForkUnsafeScope {
 public:
  ForkUnsafeScope();
  ForkUnsafeScope(const ForkUnsafeScope&) = delete;
  ForkUnsafeScope& operator=(const ForkUnsafeScope&) = delete;
  ~ForkUnsafeScope();
};

// If so, nothing of the library may be used or freed.
bool WasForkedInUnsafeScope();

// A child finds it unlocked. What it guards must change only in a ForkUnsafeScope.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::atomic<uint32_t> holder_ = 0;  // Its generation.
};

}  // namespace opf
