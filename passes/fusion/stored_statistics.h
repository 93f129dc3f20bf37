// Values inside a kernel are not rounded. But if it stores one in 16 bits, and also its mean in 32,
// a later kernel would find the rounding error as their difference. Where a plane is constant, a
// norm then magnifies that error hundreds of times. So such statistics are of the rounded values.
#pragma once

#include "ir/graph/graph.h"

namespace opf {

// Adds a Cast to the fusions that need one.
void TakeStatisticsAsStored(Graph& graph);

}  // namespace opf
