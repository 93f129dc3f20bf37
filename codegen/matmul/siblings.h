// Matmuls that read the same input become one.
#pragma once

#include "passes/pass.h"

namespace opf {

// Linear layers whose results meet element by element, as in SwiGLU, get interleaved columns, so
// that one epilogue sees both. Those whose results are only rearranged, as queries, keys and values
// are, are put side by side.
void JoinSiblings(Graph& graph, PassContext& context);

}  // namespace opf
