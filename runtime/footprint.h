// The memory that keeping a plan takes, in blocks that other plans may share.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/plan/plan.h"

namespace opf {

struct MemoryBytes {
  int64_t host = 0, device = 0;
};

struct MemoryBlock {
  const void* identity;
  MemoryBytes bytes;
};

using Footprint = std::vector<MemoryBlock>;

// An estimate of its host memory, once it is loaded and its graphs are recorded.
void AddFootprint(const Plan& plan, Footprint& footprint);

}  // namespace opf
