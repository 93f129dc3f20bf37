// The source text that the kernels of matmuls and of convolutions share.
#pragma once

#include <string>

#include "ir/plan/plan.h"

namespace opf {

// The value of kernels/matmul/problem.cuh's `Operands`, without its k. fp32 stands for tf32.
std::string_view OperandsName(DType dtype);

// A member function Wgmma(sums, a, b, adds), for 64 rows of `columns` sums.
std::string WgmmaSource(DType dtype, int columns);
// The same with `a` in registers. A 16-bit `b` may have K down its columns, as values do.
enum class DepthOfB { kAlongRows, kDownColumns };
std::string RegisterWgmmaSource(DType dtype, int columns, DepthOfB depth = DepthOfB::kAlongRows);

// An initializer of kernels/matmul/problem.cuh's `Matrix`.
std::string MatrixSource(const TensorMap& map);

}  // namespace opf
