// Branches that differ only in their weights and inputs, and that end side by side in a Concat,
// become one computation with an axis of branches in front. Embedding bags, the heads of an
// ensemble and attention that is written head by head then take a few kernels in all.
#pragma once

#include "passes/pass.h"

namespace opf {

Pass StackBranchesPass();

}  // namespace opf
