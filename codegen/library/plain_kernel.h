// A library may have no algorithm for a problem, so a plain kernel stands behind its call.
#pragma once

#include <vector>

#include "ir/plan/plan.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

std::vector<Call> WithPlainKernel(Call library_call, const Region& region, PassOptions options);

}  // namespace opf
