// How a call into the library lives with the interpreter: its GIL, Ctrl-C, fork and exit.
#pragma once

namespace opfuse::python {

// Once, when the module is imported.
void PrepareLibraryCalls();

// Keep one around each call. It releases the GIL.
class LibraryCall {
 public:
  LibraryCall();
  LibraryCall(const LibraryCall&) = delete;
  LibraryCall& operator=(const LibraryCall&) = delete;
  ~LibraryCall();
};

}  // namespace opfuse::python
