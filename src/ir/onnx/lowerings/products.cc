#include "ir/onnx/lowerings/families.h"

namespace opf {
namespace {

Expr Gemm(OnnxOp& op) {
  std::vector<Value*> operands = {op.input(0), op.input(1)};
  if (op.input(0).rank() != 2 || op.input(1).rank() != 2) {
    throw InvalidInput("it takes two matrices, not ", operands[0]->type, " and ",
                       operands[1]->type);
  }
  const double alpha = op.Float("alpha", 1);
  const double beta = op.Float("beta", 1);
  if (!IsFloat(op.input().dtype()) && (alpha != 1 || beta != 1)) {
    throw Unsupported("alpha and beta on integers are not supported");
  }
  // As in BLAS, C is not read when beta is zero.
  if (op.has_input(2) && beta != 0) {
    const Expr c = op.input(2);
    const bool exact = RoundTo(c.dtype(), beta) == beta;
    const Expr wide = exact ? c : Convert(c, Widened(c.dtype()));
    operands.push_back(beta == 1 ? c : Convert(wide * beta, c.dtype()));
  }
  return op.builder().Emit(
      Op::kMatMul, std::move(operands),
      {.alpha = alpha, .transpose_a = op.Flag("transA"), .transpose_b = op.Flag("transB")});
}

}  // namespace

Expr MatrixProduct(Expr a, Expr b) {
  Ints added;
  if (a.rank() == 1) added.push_back(-2);
  if (b.rank() == 1) added.push_back(-1);
  const Expr left = a.rank() == 1 ? Unsqueeze(a, {0}) : a;
  const Expr right = b.rank() == 1 ? Unsqueeze(b, {1}) : b;
  return Squeeze(MatMul(left, right), added);
}

void AddProducts(LoweringTable& table) {
  table.Add("MatMul", Form::kPrimitive,
            [](OnnxOp& op) { return MatrixProduct(op.input(0), op.input(1)); });
  table.Add("Gemm", Form::kPrimitive, Gemm);
}

}  // namespace opf
