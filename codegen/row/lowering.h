// Rules for reductions that are too long for a row kernel.
#pragma once

#include <vector>

#include "passes/rewrite/rewriter.h"

namespace opf {

std::vector<Rule> LongRowRules();

// A norm or a softmax of such a row reads its input again, instead of storing what it makes of the
// first statistic. Duplicates must not be merged after this.
void UnshareCenteredValues(Graph& graph);

}  // namespace opf
