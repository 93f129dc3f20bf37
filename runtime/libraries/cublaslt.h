#pragma once

#include "ir/plan/plan.h"
#include "runtime/launcher.h"
#include "runtime/libraries/workspace.h"

struct cublasLtContext;

namespace opf {

// cuBLASLt on the current GPU.
class CublasLt {
 public:
  CublasLt();

  // One launcher for each algorithm that the library proposes, its favourite first. None is a
  // normal answer.
  Launchers Propose(const CublasLtCall& call, int most, LibraryWorkspace& workspace) const;

  static int64_t Version();

 private:
  std::shared_ptr<cublasLtContext> handle_;
};

}  // namespace opf
