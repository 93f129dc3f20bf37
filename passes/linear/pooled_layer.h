// The sums of a matmul's or a convolution's result, as a smaller one of its kind.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph/walk.h"
#include "passes/linear/pooling.h"
#include "passes/rewrite/rewriter.h"

namespace opf {

struct PooledLayer {
  double flops_before = 0, flops_after = 0;
  int passes = 0;  // Kernels that an input now goes through first.
  // The operand whose elements are added up although they met one element of the other.
  const Value* merged = nullptr;
  const Value* unmerged = nullptr;  // Weights that now meet the sums of the other operand.
  double divisor = 1;
  // The sums over `divisor`, in fp32 or better. A matmul's columns may be given factors.
  std::function<Expr(Rewriter&, std::optional<Expr> column_factors)> build;
};

// None if no operation of the same kind gives these sums.
std::optional<PooledLayer> PoolMatMul(const Node& matmul, const Pooling& pooling);
std::optional<PooledLayer> PoolConv(const Node& conv, const Pooling& pooling);

// Whether `operand` can be pooled, divided by `divisor` and rounded to `dtype`.
bool KeepsPrecision(const Value* operand, double divisor, DType dtype);
// Whether adding up elements of `operand`, times any `factors`, might join terms of both signs.
bool MayMixSigns(const Value* operand, std::optional<Expr> factors = {});

// Weights of both signs make NaN of an infinite input, which their sum would not. So each sum
// becomes two weights that meet the same input: itself and zero if its terms differ in sign, and
// else its halves.
std::vector<Expr> SumsThatKeepNaN(Expr weights, const std::function<Expr(Expr)>& sum);

// A free size counts as a typical one.
double CountElements(const Shape& shape);

}  // namespace opf
