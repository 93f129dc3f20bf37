// Brings each attention that the kernel can take into the form of schedule.h.
#pragma once

#include "passes/pass.h"

namespace opf {

void LowerAttention(Graph& graph, PassContext& context);

}  // namespace opf
