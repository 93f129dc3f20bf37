#pragma once

#include "ir/plan/plan.h"
#include "runtime/launcher.h"
#include "runtime/libraries/workspace.h"

struct cudnnContext;  // NOLINT(readability-identifier-naming)

namespace opf {

// cuDNN on the current GPU.
class Cudnn {
 public:
  Cudnn();

  // One launcher for each of the first `most` fitting engines, in the order of the library's
  // heuristic. None is a normal answer.
  Launchers Propose(const ConvCall& call, int most, LibraryWorkspace& workspace) const;

  // Such as 91400, or 0 if cuDNN 9 is not installed or $OPFUSE_NO_CUDNN is set.
  static int64_t Version();

 private:
  std::shared_ptr<cudnnContext> handle_;
};

}  // namespace opf
