// Rules that give a convolution to our kernel, or to a matmul.
#pragma once

#include "passes/layout/channels_last.h"
#include "passes/rewrite/rewriter.h"

namespace opf {

// Packs the weights for tensor cores. Constant ones are packed once, when the plan loads.
Rule PackConvRule();
Rule PatchesAsMatMulRule();
ConvAsMatMul ChooseMatMulForConv(const Node& conv, const PassOptions& options);

}  // namespace opf
