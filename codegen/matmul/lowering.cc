#include <algorithm>

#include "ir/graph/infer.h"
#include "passes/rules/rules.h"
#include "codegen/matmul/split_fp32.h"
#include "codegen/scalar/scalarize.h"
#include "codegen/matmul/schedule.h"

namespace opf {
namespace {

// [matrices, rows, k]. A weight that must move for this moves once, when the plan loads.
Expr AlongK(Expr x, bool k_is_last) {
  x = Reshape(x, {Product(BatchOf(x.shape())), x.dim(-2), x.dim(-1)});
  return k_is_last ? x : Transpose(x, {0, 2, 1});
}

// Whether a row kernel follows anyway, as for a norm.
bool LeadsToReduction(const Value* value, int steps) {
  return std::ranges::any_of(value->users, [&](const Node* user) {
    const bool passes = IsElementwise(user->op) || user->op == Op::kReshape;
    if (IsReduce(user->op)) return user->attributes.axes == Ints{value->type.rank() - 1};
    return passes && steps > 0 && LeadsToReduction(user->result(), steps - 1);
  });
}

// Whether a row kernel gives it anyway, as for a norm.
bool FollowsReduction(const Value* value, int steps) {
  const Node& node = *value->producer;
  if (IsReduce(node.op)) return node.attributes.axes == Ints{value->type.rank() - 1};
  const auto follows = [&](const Value* operand) { return FollowsReduction(operand, steps - 1); };
  return (IsElementwise(node.op) || IsView(node.op)) && steps > 0 &&
         std::ranges::any_of(node.operands, follows);
}

Expr Multiply(Expr a, Expr b, ProductForm form) {
  if (form == ProductForm::kHalves) return SplitMatMul(a, b);
  if (form == ProductForm::kTf32Parts) return Tf32PartsMatMul(a, b);
  const int64_t multiple = kTileAlignment / ByteWidth(a.dtype());
  return a.builder().Emit(Op::kMatMul, {PadToMultiple(a, multiple), PadToMultiple(b, multiple)},
                          {.transpose_b = true, .text = std::string(kOnTiles)}, {DType::kF32});
}

Replacement ProductAsTiles(Rewriter& r) {
  const Node& node = r.node();
  if (IsTileProduct(node) || !WantsTiles(node, r.options())) return {};
  Expr a = AlongK(r.operand(0), !node.attributes.transpose_a);
  Expr b = AlongK(r.operand(1), node.attributes.transpose_b);
  const int64_t k = a.dim(2).constant();
  const int64_t rows = (a.dim(0) * a.dim(1)).constant();
  if (b.dim(0) == 1) a = Reshape(a, {1, rows, k});
  constexpr int kMostStepsToNorm = 6;
  const ProductProblem problem{rows, b.dim(1).constant(), k,
                               LeadsToReduction(r.root(), kMostStepsToNorm),
                               FollowsReduction(r.operand(0), 2 * kMostStepsToNorm)};
  const ProductForm form = r.options().Splits(a.dtype()) && ReadsWindows(a, r.options())
                               ? ProductForm::kTf32Parts
                               : ChooseForm(problem, a.dtype(), r.options());
  // Too few tiles to fill the GPU are each cut along K, and a kernel adds the parts in order.
  const int64_t parts = b.dim(0) == 1 ? PredictProduct(problem, form, r.options().device).parts : 1;
  const auto cut = [&](Expr x) {
    return parts == 1 ? x : Transpose(Reshape(x, {x.dim(1), parts, k / parts}), {1, 0, 2});
  };
  Expr sums = Multiply(cut(a), cut(b), form);
  if (parts > 1) sums = Reduce(Op::kReduceSum, sums, {0});
  sums = Reshape(sums, r.root().shape());
  if (node.attributes.alpha != 1) sums = sums * node.attributes.alpha;
  if (node.operands.size() == 3) sums = sums + Convert(r.operand(2), DType::kF32);
  return Convert(sums, r.root().dtype());
}

// The tile product that `value` follows from, element by element, and is the only use of.
const Node* SoleProductBehind(const Value* value) {
  constexpr int kMaxSteps = 32;
  for (int step = 0; step < kMaxSteps && value->users.size() == 1; ++step) {
    const Node& node = *value->producer;
    if (IsTileProduct(node)) return &node;
    if (!IsElementwise(node.op) && node.op != Op::kReshape) break;
    const auto source = std::ranges::find_if(node.operands, [&](const Value* operand) {
      return operand->type.elements() == value->type.elements();
    });
    if (source == node.operands.end()) break;
    value = *source;
  }
  return nullptr;
}

// An epilogue reduces each span, and a small kernel finishes, so the product is never stored.
Replacement ReduceInTiles(Rewriter& r) {
  const Op op = r.node().op;
  const Expr x = r.operand(0);
  const int64_t length = ReductionLength(r.node());
  if (length <= kMaxSpan || length % kMaxSpan != 0 || !r.options().fuse) {
    return {};
  }
  const ReduceMaps maps = SplitAxes(x->type.sizes(), r.node().attributes.axes);
  const Node* product = SoleProductBehind(x);
  if (product == nullptr || product->result()->shape()[2].constant() % kMaxSpan != 0 ||
      maps.reduced.axes.size() != 1 || maps.reduced.axes[0].stride != 1) {
    return {};
  }
  const Expr spans =
      Reshape(Convert(x, Widened(x.dtype())), {maps.kept.extent(), length / kMaxSpan, kMaxSpan});
  return Reshape(Convert(Reduce(op, Reduce(op, spans, {2}), {1}), x.dtype()), r.root().shape());
}

}  // namespace

Rule ProductAsTilesRule() { return {"product-as-tiles", {Op::kMatMul}, ProductAsTiles}; }

Rule ReduceInTilesRule() {
  return {"reduce-in-tiles",
          {Op::kReduceSum, Op::kReduceProd, Op::kReduceMax, Op::kReduceMin},
          ReduceInTiles,
          Numerics::kReorders};
}

}  // namespace opf
