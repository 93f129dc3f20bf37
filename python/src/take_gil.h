#pragma once

#include <Python.h>

namespace opfuse::python {

// Once Python is exiting, it ends a daemon thread that asks for the GIL with pthread_exit, which
// aborts the process at the first C++ destructor. Here such a thread sleeps, as from Python 3.14.
void TakeGil(PyThreadState* state);

}  // namespace opfuse::python
