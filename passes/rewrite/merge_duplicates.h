#pragma once

#include "passes/pass.h"

namespace opf {

// Keeps one of each set of nodes that compute the same thing. Returns whether any went.
bool MergeDuplicates(Graph& graph, PassContext& context);

}  // namespace opf
