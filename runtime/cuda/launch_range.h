#pragma once

#include "ir/plan/plan.h"

namespace opf {

// An NVTX range for as long as it lives, which shows a launch's ONNX nodes in Nsight.
class LaunchRange {
 public:
  explicit LaunchRange(const Launch& launch);
  LaunchRange(const LaunchRange&) = delete;
  LaunchRange& operator=(const LaunchRange&) = delete;
  ~LaunchRange();
};

}  // namespace opf
