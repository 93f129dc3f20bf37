// Assigns each temporary of a plan an offset in one arena. Buffers that are alive together never
// overlap, and a launch's outputs never overlap its inputs. Needs no GPU.
#pragma once

#include <vector>

#include "ir/plan/plan.h"

namespace opf {

struct MemoryPlan {
  std::vector<int64_t> offsets;  // For each buffer; meaningful for temporaries.
  int64_t bytes = 0;
  int64_t most_alive_bytes = 0;  // Which no arena can be smaller than.
};

MemoryPlan PlanMemory(const Plan& plan);

}  // namespace opf
