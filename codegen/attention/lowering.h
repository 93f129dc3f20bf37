#pragma once

#include "passes/pass.h"

namespace opf {

// Makes a fusion of each attention, with the views around it.
void FuseAttention(Graph& graph, PassContext& context);

}  // namespace opf
