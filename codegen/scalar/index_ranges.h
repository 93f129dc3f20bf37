// A gather whose indices cannot be out of range needs no check, and so a run does not wait for it.
#pragma once

#include "ir/graph/graph.h"

namespace opf {

// Sets `in_range` on each Take for which interval arithmetic proves it.
void MarkIndicesInRange(Graph& graph);

}  // namespace opf
