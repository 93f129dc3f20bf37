// The discrete Fourier transform, in fp64 matmuls.
#pragma once

#include "ir/graph/builder.h"

namespace opf {

// Takes [..., samples, 1 or 2] to the first `count` of `length` frequencies: [..., count, 2].
Expr Fourier(Expr x, int64_t length, int64_t count, bool inverse);

}  // namespace opf
