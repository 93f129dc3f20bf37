// Rules that make contractions with few terms faster in a loop kernel.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

Rule OuterProductRule();
Rule DepthwiseChannelsLastRule();
Rule NarrowIndicesRule();

}  // namespace opf
