#pragma once

#include <cuda.h>

#include "ir/plan/plan.h"

namespace opf {

// What a kernel hands to TMA.
CUtensorMap Encode(const TensorMap& map, void* buffer);

}  // namespace opf
