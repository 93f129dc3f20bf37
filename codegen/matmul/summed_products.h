#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

// a @ v + b @ w = concat(a, b) @ concat(v, w), as where a residual block projects its shortcut.
// Neither product is then stored for the other to read.
Rule SummedProductsRule();

}  // namespace opf
