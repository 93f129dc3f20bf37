// Adds a library's launches to a graph. They can only be captured, and CUDA fails every wait for a
// context while one of its streams is. So they are captured in a green context, which shares the
// device's memory and kernels, and then moved to the device's own context.
#pragma once

#include <functional>

#include "runtime/cuda/cuda.h"

namespace opf {

// They wait for `before`, and end in the nodes that it returns.
GraphNodes CaptureInto(cudaGraph_t graph, const GraphNodes& before,
                       const std::function<void(cudaStream_t)>& enqueue);

}  // namespace opf
