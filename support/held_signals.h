#pragma once

#include <csignal>

namespace opf {

// While it lives, this thread puts off the signals by which a user or a supervisor ends a process,
// so that a few steps finish or are undone first. Signals that the program handles are left alone.
class HeldSignals {
 public:
  HeldSignals();
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

  // Whether the process will end once they are let through.
  bool IsAnyPending() const;

 private:
  sigset_t fatal_{};
  sigset_t blocked_here_{};
};

}  // namespace opf
