// A caller may stop long work, as Python does for Ctrl-C.
#pragma once

#include <exception>

namespace opf {

// It is no Error, so that a search which takes an Error for "no" does not go on.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "the call was interrupted"; }
};

// For this thread. Null removes the check.
void SetInterruptCheck(int (*should_stop)(void*), void* argument);

// Asks this thread's check, at most ten times a second, so it is cheap enough for every node.
void ThrowIfInterrupted();

}  // namespace opf
