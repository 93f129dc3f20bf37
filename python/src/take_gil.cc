// It is compiled without exceptions, so that its cleanup handler is C's, which unwinds no frame of
// C++.
#include "take_gil.h"

#include <pthread.h>
#include <unistd.h>

namespace opfuse::python {
namespace {

void SleepUntilExit(void* /*argument*/) {
  for (;;) pause();
}

}  // namespace

void TakeGil(PyThreadState* state) {
  pthread_cleanup_push(SleepUntilExit, nullptr);
  PyEval_RestoreThread(state);
  pthread_cleanup_pop(0);
}

}  // namespace opfuse::python
