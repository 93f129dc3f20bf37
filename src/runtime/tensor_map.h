#pragma once

#include <cuda.h>

#include "ir/plan.h"

namespace opf {

// What a kernel hands to TMA. With `tf32`, fp32 values are rounded as they are loaded.
CUtensorMap Encode(const TensorMap& map, void* buffer, bool tf32);

}  // namespace opf
