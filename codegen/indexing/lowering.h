// Brings scatters and TopK into the forms that their kernels take.
#pragma once

#include "passes/pass.h"

namespace opf {

void LowerIndexing(Graph& graph, PassContext& context);

}  // namespace opf
