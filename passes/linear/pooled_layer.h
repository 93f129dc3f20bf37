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
// False only if it is a constant whose elements all have one sign.
bool MayMixSigns(const Value* operand);
// Where weights of both signs met an infinity, the sum was NaN. Their own sum has one sign.
inline Expr InfinityAsNaN(Expr x) { return x + (x - x); }

// A free size counts as a typical one.
double CountElements(const Shape& shape);

}  // namespace opf
