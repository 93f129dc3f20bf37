#include "codegen/matmul/lowering.h"

#include <algorithm>

#include "codegen/matmul/choice.h"
#include "codegen/matmul/schedule.h"
#include "codegen/matmul/split_fp32.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// [matrices, rows, k]. A weight that must move for this moves once, when the plan loads.
Expr AlongK(Expr x, bool k_is_last) {
  x = Reshape(x, {Product(BatchOf(x.shape())), x.dim(-2), x.dim(-1)});
  return k_is_last ? x : Transpose(x, {0, 2, 1});
}

Expr Multiply(Expr a, Expr b, GemmForm form) {
  if (form == GemmForm::kSplitFp16) return SplitFp16Gemm(a, b);
  if (form == GemmForm::kSplitTf32) return SplitTf32Gemm(a, b);
  const int64_t multiple = kTileAlignment / ByteWidth(a.dtype());
  return a.builder().Emit(Op::kGemm, {PadToMultiple(a, multiple), PadToMultiple(b, multiple)},
                          attr::MatMul{.transpose_b = true, .e4m3 = form == GemmForm::kFp8});
}

Replacement MatMulAsGemm(Rewriter& r) {
  const Node& node = r.node();
  if (!WantsGemm(node, r.options())) return {};
  Expr a = AlongK(r.operand(0), !node.matmul().transpose_a);
  Expr b = AlongK(r.operand(1), node.matmul().transpose_b);
  const int64_t k = a.dim(2).constant();
  const int64_t rows = (a.dim(0) * a.dim(1)).constant();
  if (b.dim(0) == 1) a = Reshape(a, {1, rows, k});
  const auto [form, split_k] = ChooseGemm(node, a, r.options());
  const int64_t slices = split_k.slices;
  const auto cut = [&](Expr x) {
    return slices == 1 ? x : Transpose(Reshape(x, {x.dim(1), slices, k / slices}), {1, 0, 2});
  };
  Expr sums = Multiply(cut(a), cut(b), form);
  if (slices > 1) sums = Reduce(Op::kReduceSum, sums, {0});
  return ScaledAndBiased(r, sums);
}

// The GEMM that `value` follows from, element by element, and is the only use of.
const Node* SoleGemmBehind(const Value* value) {
  constexpr int kMostSteps = 32;
  return WalkProducers(
             value, kMostSteps,
             [&](const Node& node) {
               const Value* result = node.result();
               if (result->users.size() != 1 || result->type.elements() != value->type.elements())
                 return Visit::kStop;
               if (IsGemm(node.op)) return Visit::kFound;
               return FollowIf(IsElementwise(node.op) || node.op == Op::kReshape);
             })
      .found;
}

// An epilogue reduces each subtile, and a small kernel finishes, so the GEMM's result is never
// stored.
Replacement ReduceInTiles(Rewriter& r) {
  const Op op = r.node().op;
  const Expr x = r.operand(0);
  const int64_t length = ReductionLength(r.node());
  if (length <= kMaxSubtile || length % kMaxSubtile != 0 || !r.options().fuse) {
    return {};
  }
  const ReduceMaps maps = SplitAxes(x->type.sizes(), r.node().reduce().axes);
  const Node* gemm = SoleGemmBehind(x);
  if (gemm == nullptr || gemm->result()->shape()[2].constant() % kMaxSubtile != 0 ||
      maps.reduced.axes.size() != 1 || maps.reduced.axes[0].stride != 1) {
    return {};
  }
  const Expr subtiles = Reshape(Convert(x, Widened(x.dtype())),
                                {maps.kept.extent(), length / kMaxSubtile, kMaxSubtile});
  return Reshape(Convert(Reduce(op, Reduce(op, subtiles, {2}), {1}), x.dtype()), r.root().shape());
}

}  // namespace

Expr ScaledAndBiased(Rewriter& r, Expr sums) {
  const Node& node = r.node();
  sums = Reshape(sums, r.root().shape());
  if (node.matmul().alpha != 1) sums = sums * node.matmul().alpha;
  if (node.operands.size() == 3) sums = sums + Convert(r.operand(2), sums.dtype());
  return Convert(sums, r.root().dtype());
}

std::vector<Rule> GemmRules() {
  return {{"product-as-tiles", {Op::kMatMul}, MatMulAsGemm},
          {"reduce-in-tiles",
           {Op::kReduceSum, Op::kReduceProd, Op::kReduceMax, Op::kReduceMin},
           ReduceInTiles,
           Numerics::kReorders}};
}

}  // namespace opf
