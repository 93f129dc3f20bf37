// Assigns each temporary of a plan an offset in one arena. Buffers that are alive together never
// overlap, and a launch's outputs never overlap its inputs. Needs no GPU.
#pragma once

#include <vector>

#include "ir/plan.h"

namespace opf {

struct MemoryPlan {
  std::vector<int64_t> offsets;  // For each buffer; meaningful for temporaries.
  int64_t bytes = 0;
};

MemoryPlan PlanMemory(const Plan& plan);

}  // namespace opf
