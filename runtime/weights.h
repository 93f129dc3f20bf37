// The constants of a plan on the GPU, and what its preparation makes of them.
#pragma once

#include <memory>
#include <vector>

#include "ir/plan/plan.h"
#include "runtime/gpu.h"

namespace opf {

// Returns a weight for each buffer that is one, and null for the others. Work that another plan has
// done is not done again, and only the weights that runs read keep their memory.
std::vector<std::shared_ptr<Weight>> LoadWeights(const Plan& plan, Gpu& gpu);

}  // namespace opf
