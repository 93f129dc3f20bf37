#include "library_call.h"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <utility>

#include "opfuse/opfuse.h"
#include "take_gil.h"

namespace opfuse::python {
namespace {

namespace nb = nanobind;

std::atomic<int> calls_in_progress = 0;
std::atomic<bool> is_exiting = false;
pthread_t main_thread;
nb::handle signal_module;
thread_local PyThreadState* released_state = nullptr;  // Set during a call.
thread_local bool has_interrupt_check = false;

// Another handler might not raise, or might call opfuse, so it runs once the call has ended.
bool IsKeyboardInterruptDue() noexcept try {
  const nb::object handler = signal_module.attr("getsignal")(SIGINT);
  if (!handler.is(signal_module.attr("default_int_handler")) || PyOS_InterruptOccurred() == 0)
    return false;
  PyErr_SetInterrupt();  // Asking has cleared it.
  return true;
} catch (...) {
  return false;
}

int ShouldStop(void* /*argument*/) {
  // ONNX Runtime's provider calls the library on this thread too.
  if (released_state == nullptr) return 0;
  if (is_exiting) return 1;
  if (pthread_equal(pthread_self(), main_thread) == 0) return 0;
  TakeGil(released_state);
  const bool is_due = IsKeyboardInterruptDue();
  PyEval_SaveThread();
  return is_due ? 1 : 0;
}

// Exit destroys the library's static objects and unloads CUDA, which daemon threads may be using.
void StopCallsInProgress() {
  is_exiting = true;
  while (const int calls = calls_in_progress) calls_in_progress.wait(calls);
}

void ForgetOtherThreads() {
  calls_in_progress = 0;
  main_thread = pthread_self();
}

}  // namespace

void PrepareLibraryCalls() {
  main_thread =
      nb::cast<pthread_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  // The functions of `signal` itself are written in Python, so they would run pending handlers.
  signal_module = nb::module_::import_("_signal").release();
  Py_AtExit(StopCallsInProgress);
  pthread_atfork(nullptr, nullptr, ForgetOtherThreads);
  // Python never frees what a daemon thread holds.
  nb::set_leak_warnings(false);
}

LibraryCall::LibraryCall() {
  if (!std::exchange(has_interrupt_check, true)) opfuse_set_interrupt_check(ShouldStop, nullptr);
  ++calls_in_progress;
  released_state = PyEval_SaveThread();
}

LibraryCall::~LibraryCall() {
  --calls_in_progress;
  calls_in_progress.notify_one();
  TakeGil(std::exchange(released_state, nullptr));
}

}  // namespace opfuse::python
