// opfuse runs a few operators only for some sizes or values. A node that has been claimed cannot be
// given back, so the provider takes those only where the graph fixes what the limit depends on.
#pragma once

#include <string>

#include "core/session/onnxruntime_cxx_api.h"

namespace opfuse::provider {

struct RunTimeLimit {
  bool exists = false;
  std::string why_it_may_be_passed;  // Empty if a trial of the node holds for every run.
};

RunTimeLimit LimitOf(Ort::ConstNode node);

}  // namespace opfuse::provider
