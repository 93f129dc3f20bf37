// The rewrites that remove work, run until none applies.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

void Simplify(Graph& graph, PassContext& context);
Pass SimplifyPass();
// Constant folding alone: all that the unfused baseline gets.
Pass FoldPass();

// These two see the nodes as they were imported, before any composite is opened.
Pass UserRulesPass();
Pass MergeLayersPass();

// The rules of `families`, behind constant folding.
std::vector<Rule> AfterFolding(std::initializer_list<std::vector<Rule>> families);

}  // namespace opf
