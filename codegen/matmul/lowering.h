// Rules that give matmuls to our GEMM.
#pragma once

#include <vector>

#include "passes/rewrite/rewriter.h"

namespace opf {

std::vector<Rule> GemmRules();

}  // namespace opf
