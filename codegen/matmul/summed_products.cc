#include "codegen/matmul/summed_products.h"

#include "codegen/matmul/choice.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"
#include "passes/layout/placed_concats.h"

namespace opf {
namespace {

// Its A is stored by a kernel, which can do so into the Concat.
bool IsJoinable(const Value* product, const PassOptions& options) {
  const Node& node = *product->producer;
  if (node.op != Op::kMatMul || product->users.size() > 1 || !IsHalf(product->dtype()) ||
      node.matmul().transpose_a || node.matmul().alpha != 1 || node.operands[1]->type.rank() != 2 ||
      !IsWeight(node.operands[1]) || node.operands[1]->users.size() > 1 ||
      !WantsGemm(node, options))
    return false;
  const Value* a = node.operands[0];
  const int64_t row_bytes = a->type.sizes().back() * ByteWidth(a->dtype());
  const Op source = BeforeReshapes(a)->producer->op;
  return a->dtype() == product->dtype() && row_bytes >= kLeastPartRowBytes &&
         row_bytes % kTileAlignment == 0 && !IsView(source) && source != Op::kInput;
}

Replacement JoinSummedProducts(Rewriter& r) {
  if (!IsJoinable(r.operand(0), r.options()) || !IsJoinable(r.operand(1), r.options()) ||
      r.operand(0)->type != r.operand(1)->type)
    return {};
  std::vector<Expr> inputs;
  std::vector<Expr> weights;
  int64_t depth = 0;
  for (const int side : {0, 1}) {
    const Node& product = *r.operand(side)->producer;
    const Expr own = r.Wrap(product.operands[1]);
    inputs.push_back(r.Wrap(product.operands[0]));
    weights.push_back(product.matmul().transpose_b ? own : Transpose(own, {1, 0}));
    depth += inputs.back().dim(-1).constant();
  }
  // So even a Concat that must be copied moves less than the product did.
  if (depth > r.root().dim(-1).constant()) return {};
  const DType wide = Widened(r.root().dtype());
  Expr sum = r.Emit(Op::kMatMul, {Concat(inputs, inputs[0].rank() - 1), Concat(weights, 1)},
                    attr::MatMul{.transpose_b = true}, {wide});
  for (const int side : {0, 1}) {
    r.Absorb(r.operand(side));
    const std::vector<Value*>& operands = r.operand(side)->producer->operands;
    if (operands.size() == 3) sum = sum + Convert(r.Wrap(operands[2]), wide);
  }
  return Convert(sum, r.root().dtype());
}

}  // namespace

Rule SummedProductsRule() {
  return {"join-summed-products", {Op::kAdd}, JoinSummedProducts, Numerics::kReorders};
}

}  // namespace opf
