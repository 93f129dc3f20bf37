#include "support/interrupt.h"

#include <chrono>

namespace opf {
namespace {

struct InterruptCheck {
  int (*should_stop)(void*) = nullptr;
  void* argument = nullptr;
  std::chrono::steady_clock::time_point next;
};

thread_local InterruptCheck interrupt_check;

}  // namespace

void SetInterruptCheck(int (*should_stop)(void*), void* argument) {
  interrupt_check = {should_stop, argument};
}

void ThrowIfInterrupted() {
  constexpr std::chrono::milliseconds kInterval{100};
  InterruptCheck& check = interrupt_check;
  if (check.should_stop == nullptr || std::chrono::steady_clock::now() < check.next) return;
  if (check.should_stop(check.argument) != 0) throw Interrupted();
  check.next = std::chrono::steady_clock::now() + kInterval;
}

}  // namespace opf
