#include "codegen/matvec/lowering.h"

#include "codegen/matmul/lowering.h"
#include "codegen/matvec/schedule.h"
#include "codegen/quantized/packed_weights.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

Replacement MatMulAsMatVec(Rewriter& r) {
  const Node& node = r.node();
  if (!WantsMatVec(node, r.options())) return {};
  const MatMulShape shape = MeasureMatMul(node);
  const Expr a = node.matmul().transpose_a ? SwapLastAxes(r.operand(0)) : r.operand(0);
  const Expr b = Reshape(r.operand(1), {r.operand(1).dim(-2), r.operand(1).dim(-1)});
  const Dim rows = Product(shape.batch) * shape.m;
  const Expr input = Reshape(a, {rows, shape.k});
  const Expr weights = node.matmul().transpose_b ? b : SwapLastAxes(b);
  const std::optional<PackedWeights> packed = PackWeights(weights);
  const std::vector<Type> type = {{DType::kF32, {rows, shape.n}}};
  Node& product =
      packed ? r.EmitNode(Op::kPackedMatMul,
                          {input, packed->words, packed->scales, packed->zero_points}, {}, type)
             : r.EmitNode(Op::kMatMul, {input, weights}, attr::MatMul{.transpose_b = true}, type);
  product.role = Role::kMatVec;
  return ScaledAndBiased(r, r.Wrap(product.result()));
}

}  // namespace

bool WantsMatVec(const Node& matmul, const PassOptions& options) {
  if (matmul.op != Op::kMatMul || matmul.role != Role::kNone ||
      Widened(matmul.operands[0]->dtype()) != DType::kF32 ||
      Product(BatchOf(matmul.operands[1]->shape())) != 1) {
    return false;
  }
  const MatMulShape shape = MeasureMatMul(matmul);
  const int64_t rows = (Product(shape.batch) * shape.m).constant();
  return SuitsMatVec(rows, shape.n.constant(), shape.k.constant(), matmul.operands[1]->dtype(),
                     options.device) &&
         IsWeight(matmul.operands[1]) && options.PicksGenerated(matmul.origins);
}

Rule MatVecRule() { return {"product-as-rows", {Op::kMatMul}, MatMulAsMatVec}; }

}  // namespace opf
