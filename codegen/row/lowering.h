// Rules for reductions that are too long for a row kernel.
#pragma once

#include <vector>

#include "passes/rewrite/rewriter.h"

namespace opf {

std::vector<Rule> LongRowRules();

}  // namespace opf
