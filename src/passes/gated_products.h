#pragma once

#include "passes/pass.h"

namespace opf {

// Two tile products of one input, whose results meet element by element as in SwiGLU, become one
// whose columns alternate between their weights. Its epilogue then has both halves of each pair.
void PairGatedProducts(Graph& graph, PassContext& context);

}  // namespace opf
