// From a fused graph to a plan: buffers for its values, and candidate launches for its fusions.
#pragma once

#include "ir/plan/plan.h"
#include "passes/fusion/fingerprint.h"
#include "passes/options.h"

namespace opf {

Plan BuildPlan(const Graph& fused, const PassOptions& options, ByRegion<Launch>& emitted);

}  // namespace opf
