// Products on the 8-bit tensor cores: a MatMul of bytes with int32 sums, or of fp8 codes with fp32
// sums. Both give nothing where no such GEMM suits the problem.
#pragma once

#include <optional>

#include "ir/graph/builder.h"
#include "passes/options.h"

namespace opf {

// What `layer`, a MatMul or a Conv, sums from `x` and `weights` in place of its own operands. They
// are int32, each a byte or a byte less a zero point.
std::optional<Expr> MultiplyAsBytes(const Node& layer, Expr x, Expr weights,
                                    const PassOptions& options);
// The same for codes of float8e4m3fn.
std::optional<Expr> MultiplyAsE4m3(const Node& layer, Expr x, Expr weights,
                                   const PassOptions& options);

}  // namespace opf
