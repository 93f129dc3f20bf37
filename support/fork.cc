#include "support/fork.h"

#include <pthread.h>

namespace opf {
namespace {

std::atomic<int> fork_unsafe_scopes = 0;
// These change only in a new child, which has one thread.
uint32_t fork_generation = 1;
bool forked_in_unsafe_scope = false;

[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  ++fork_generation;
  forked_in_unsafe_scope = fork_unsafe_scopes > 0;
});

}  // namespace

uint32_t ForkGeneration() { return fork_generation; }

ForkUnsafeScope::ForkUnsafeScope() { ++fork_unsafe_scopes; }

ForkUnsafeScope::~ForkUnsafeScope() { --fork_unsafe_scopes; }

bool WasForkedInUnsafeScope() { return forked_in_unsafe_scope; }

void ForkSafeMutex::lock() {
  while (holder_.exchange(fork_generation) == fork_generation) holder_.wait(fork_generation);
}

void ForkSafeMutex::unlock() {
  holder_ = 0;
  holder_.notify_one();
}

}  // namespace opf
