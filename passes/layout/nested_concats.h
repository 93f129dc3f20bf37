// In a dense block, each layer reads the results of all earlier ones, joined along the channels.
// Each such Concat becomes the one before and a new part. They can then all lie in one buffer, in
// which each part is stored once.
#pragma once

#include "passes/pass.h"

namespace opf {

// It gives them Role::kGrows, which keeps them out of other kernels.
void NestConcats(Graph& graph, PassContext& context);

// The same for a Concat that appends to an input and is an output, as a cache is. The new part can
// then come from the kernel in front of it.
void MarkAppends(Graph& graph, PassContext& context);

}  // namespace opf
