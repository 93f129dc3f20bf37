// A LayerNorm or an RMSNorm in front of 16-bit linear layers needs no kernel of its own.
#pragma once

#include "passes/pass.h"

namespace opf {

// Moves its gain into the weights and its shift into the bias. Role::kStandardized marks the rest.
void FoldNormsIntoWeights(Graph& graph, PassContext& context);

// Leaves that rest to the GEMM, unless its kernel is needed anyway. A residual reads the GEMM's
// statistics.
void StandardizeInGemms(Graph& graph, PassContext& context);

}  // namespace opf
