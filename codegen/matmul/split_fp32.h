// fp32 matmuls on fp16 tensor cores. Each row of an operand is scaled by a power of two and split
// into a high and a low half, and three products of halves give the sum.
//
// Halves lose the last bits of values far below their row's largest. So each row of A is checked,
// as the model runs, against a bound on what that loses. If any row fails, the matmul runs in
// plain fp32.
#pragma once

#include "ir/graph/builder.h"

namespace opf {

// a @ transpose(b), for [batch or 1, m, k] and [batch or 1, n, k].
Expr SplitFp16Gemm(Expr a, Expr b);

// The same as three tf32 products, which take twice as long, but need no pass over `a`. Tensor
// cores read the upper bits of both, and the kernel splits off the rest of `a`.
Expr SplitTf32Gemm(Expr a, Expr weights);

// Weights for three tf32 products. Both operands are enlarged by 2^24, since tf32 would otherwise
// drop the low part of a tiny number. Where that could overflow, the kernel multiplies in plain
// fp32.
struct Tf32Weights {
  Expr enlarged;
  Expr range;  // A Tf32Range of kernels/matmul/problem.cuh.
};
// `depth` is the axis that is summed over.
Tf32Weights EnlargeForTf32(Expr weights, int64_t depth);

// Tensor cores cut each sum toward zero, and that bias would add up over the layers of a network.
// This enlarges `rest`, the low part of `whole`, by what a term loses on average in that many
// instructions. A number with no low part, such as a small integer, stays exact.
Expr AgainstTruncation(Expr rest, Expr whole, double truncations);

// With 11 significant bits. `round` is applied to the magnitude.
Expr AsTf32(Expr x, Op round);

// Pads the last axis with zeros.
Expr PadToMultiple(Expr x, int64_t multiple);

}  // namespace opf
