// Attention reads heads of whole vectors. Others would be padded by a copy in each run.
#pragma once

#include "passes/pass.h"

namespace opf {

// Pads the weights of the layers around it instead, where only views lie between them and it.
void PadHeadsInWeights(Graph& graph, PassContext& context);

}  // namespace opf
