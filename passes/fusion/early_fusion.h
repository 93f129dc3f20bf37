#pragma once

#include "passes/pass.h"

namespace opf {

// Makes each tile convolution a fusion, with the run of nodes behind it that saves the most time.
// It comes before other fusion, which would join a pool to the norm behind it, beyond a tile's
// reach.
void FuseConvolutions(Graph& graph, PassContext& context);

}  // namespace opf
