// Matmuls of small integers run on fp16 tensor cores, with the same sums.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

Rule IntegersAsHalvesRule();

}  // namespace opf
