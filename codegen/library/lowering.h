// Rules that bring matmuls and convolutions into the forms that the libraries take.
#pragma once

#include <vector>

#include "passes/rewrite/rewriter.h"

namespace opf {

Rule ExpandBatchRule();
Rule FitAddendRule();
std::vector<Rule> CudnnRules();

}  // namespace opf
