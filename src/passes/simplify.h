// The rewrites that remove work, run until none applies.
#pragma once

#include "passes/rewriter.h"

namespace opf {

void Simplify(Graph& graph, PassContext& context);

// The rules of `families`, behind constant folding.
std::vector<Rule> AfterFolding(std::initializer_list<std::vector<Rule>> families);

}  // namespace opf
