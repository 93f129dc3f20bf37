// A row that does not fit on chip, or lies in memory in short pieces, is reduced in chunks. Their
// results are reduced again.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

Rule SplitReductionRule();
// Each chunk is centred on its own mean, so one pass gives both statistics of a norm. It must run
// while the mean is still whole.
Rule SplitVarianceRule();

}  // namespace opf
