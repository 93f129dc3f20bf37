#include "codegen/matmul/swapped_rows.h"

#include <algorithm>

#include "codegen/matmul/choice.h"
#include "codegen/matmul/norm_match.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

Expr Swapped(Expr x) { return Transpose(x, {1, 0, 2}); }

bool IsSwap(const Node& node) {
  return node.op == Op::kTranspose && node.transpose().order == Ints{1, 0, 2};
}

bool TreatsRowsAlike(const Node& node, const PassOptions& options) {
  return node.op == Op::kMatMul && !node.matmul().transpose_a &&
         node.operands[1]->type.rank() == 2 && !HasByteOperands(node) &&
         (node.operands.size() == 2 || IsBias(node.operands[2]->shape(), node.result()->shape())) &&
         WantsGemm(node, options);
}

Expr Project(Rewriter& r, const Node& layer, Expr rows) {
  std::vector<Value*> operands = layer.operands;
  operands[0] = rows;
  return r.Emit(Op::kMatMul, std::move(operands), layer.attributes, layer.result()->type);
}

Replacement SwapBehindLayer(Rewriter& r) {
  const Node& layer = r.node();
  const Node& swap = *BeforeReshapes(layer.operands[0])->producer;
  const auto is_view = [](const Node* user) { return IsView(user->op); };
  if (!IsSwap(swap) || swap.result()->shape().back() != r.operand(0).dim(-1) ||
      !TreatsRowsAlike(layer, r.options()) ||
      !std::ranges::all_of(layer.result()->users, is_view) || !MatchNorm(swap.operands[0]))
    return {};
  return Reshape(Swapped(Project(r, layer, r.Wrap(swap.operands[0]))), r.root().shape());
}

Replacement SwapBeforeLayer(Rewriter& r) {
  const Value* sums = BeforeReshapes(r.node().operands[0]);
  const Node& layer = *sums->producer;
  if (!IsSwap(r.node()) || sums->users.size() > 1 || r.operand(0)->users.size() > 1 ||
      !TreatsRowsAlike(layer, r.options()) || sums->shape().back() != r.root().dim(-1))
    return {};
  // Only the heads' transpose makes it free.
  const Node& heads = *BeforeReshapes(layer.operands[0])->producer;
  if (heads.op != Op::kTranspose || heads.result()->type.rank() < 4) return {};
  r.Absorb(sums);
  const Expr a = r.Wrap(layer.operands[0]);
  return Project(r, layer,
                 Swapped(Reshape(a, {r.operand(0).dim(0), r.operand(0).dim(1), a.dim(-1)})));
}

}  // namespace

Rule SwappedRowsRule() {
  return {"swap-past-product", {Op::kMatMul, Op::kTranspose}, [](Rewriter& r) {
            return r.node().op == Op::kMatMul ? SwapBehindLayer(r) : SwapBeforeLayer(r);
          }};
}

}  // namespace opf
