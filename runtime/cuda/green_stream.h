// CUDA fails any wait for a context while one of its streams is captured. A green context shares
// the device's memory and kernels, but waits for the device do not look at its streams.
#pragma once

#include "runtime/cuda/cuda.h"

namespace opf {

// On all SMs of the current GPU. Null where the driver offers none.
Stream MakeGreenStream();

}  // namespace opf
