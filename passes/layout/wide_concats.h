// A Concat of many parts becomes a tree of them. A kernel takes only so many tensors, and each of
// its elements looks at every part.
#pragma once

#include "ir/graph/graph.h"

namespace opf {

void SplitWideConcats(Graph& graph);

}  // namespace opf
