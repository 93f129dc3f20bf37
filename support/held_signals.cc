#include "support/held_signals.h"

#include <pthread.h>

#include <algorithm>
#include <array>

namespace opf {
namespace {

constexpr std::array kEndingSignals = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

}  // namespace

HeldSignals::HeldSignals() {
  sigemptyset(&fatal_);
  for (const int number : kEndingSignals) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_DFL) sigaddset(&fatal_, number);
  }
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &fatal_, &before);
  blocked_here_ = fatal_;
  for (const int number : kEndingSignals) {
    if (sigismember(&before, number) == 1) sigdelset(&blocked_here_, number);
  }
}

HeldSignals::~HeldSignals() { pthread_sigmask(SIG_UNBLOCK, &blocked_here_, nullptr); }

bool HeldSignals::IsAnyPending() const {
  sigset_t pending;
  sigpending(&pending);
  return std::ranges::any_of(kEndingSignals, [&](int number) {
    return sigismember(&fatal_, number) == 1 && sigismember(&pending, number) == 1;
  });
}

}  // namespace opf
