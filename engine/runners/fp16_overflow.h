// Under fp16 precision, a run in which a value does not fit is repeated in tf32. The GPU's kernels
// report such a value themselves.
#pragma once

#include "engine/options.h"
#include "runtime/gpu.h"

namespace opf {

// For the plan that repeats a run.
Options InTf32(Options options);

bool HasFp16Infinity(const Tensor& tensor);

}  // namespace opf
