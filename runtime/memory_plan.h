// Assigns each temporary of a plan an offset in one arena. Buffers that are alive together never
// overlap, and a launch's outputs never overlap its inputs. Nor do those of branches that gain
// from running side by side. Needs no GPU.
#pragma once

#include <vector>

#include "ir/plan/plan.h"
#include "ir/target/architecture.h"

namespace opf {

struct MemoryPlan {
  std::vector<int64_t> offsets;  // For each buffer; meaningful for temporaries.
  int64_t bytes = 0;
  int64_t most_alive_bytes = 0;  // Which no arena can be smaller than.
};

MemoryPlan PlanMemory(const Plan& plan, const Rates& rates = {});

}  // namespace opf
