#include <cmath>

#include "frontend/lowerings/families.h"

namespace opf {
namespace {

// Whole factors keep the arithmetic exact. Others work in fp64, and the sum is truncated.
Expr ScaleIntegers(OnnxOp& op, Expr product, double alpha, double beta) {
  const bool whole = alpha == std::trunc(alpha) && beta == std::trunc(beta);
  const DType wide = whole ? DType::kI64 : DType::kF64;
  Expr y = Cast(product, wide) * alpha;
  if (op.has_input(2)) y = y + Expand(Cast(op.input(2), wide) * beta, y.shape());
  return Cast(y, product.dtype());
}

}  // namespace

Expr Gemm(OnnxOp& op) {
  std::vector<Value*> operands = {op.input(0), op.input(1)};
  if (op.input(0).rank() != 2 || op.input(1).rank() != 2) {
    throw InvalidInput("it takes two matrices, not ", operands[0]->type, " and ",
                       operands[1]->type);
  }
  const double alpha = op.Float("alpha", 1);
  const double beta = op.Float("beta", 1);
  attr::MatMul attributes{.transpose_a = op.Flag("transA"), .transpose_b = op.Flag("transB")};
  if (!IsFloat(op.input().dtype()) && (alpha != 1 || beta != 1)) {
    return ScaleIntegers(op, op.builder().Emit(Op::kMatMul, operands, attributes), alpha, beta);
  }
  attributes.alpha = alpha;
  // As in BLAS, C is not read when beta is zero.
  if (op.has_input(2) && beta != 0) {
    const Expr c = op.input(2);
    const bool exact = RoundTo(c.dtype(), beta) == beta;
    const Expr wide = exact ? c : Convert(c, Widened(c.dtype()));
    operands.push_back(beta == 1 ? c : Convert(wide * beta, c.dtype()));
  }
  return op.builder().Emit(Op::kMatMul, std::move(operands), attributes);
}

Expr NumpyMatMul(Expr a, Expr b, double alpha) {
  Ints added;
  if (a.rank() == 1) added.push_back(-2);
  if (b.rank() == 1) added.push_back(-1);
  const Expr left = a.rank() == 1 ? Unsqueeze(a, {0}) : a;
  const Expr right = b.rank() == 1 ? Unsqueeze(b, {1}) : b;
  return Squeeze(a.builder().Emit(Op::kMatMul, {left, right}, attr::MatMul{.alpha = alpha}), added);
}

void AddMatMuls(LoweringTable& table) {
  table.Add("MatMul", Form::kPrimitive,
            [](OnnxOp& op) { return NumpyMatMul(op.input(0), op.input(1)); });
  table.Add("Gemm", Form::kPrimitive, Gemm);
}

}  // namespace opf
