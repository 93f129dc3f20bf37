#include <algorithm>
#include <cmath>

#include "ir/eval/evaluator.h"
#include "ir/graph/infer.h"
#include "ir/sizes/index_map.h"
#include "codegen/loop/schedule.h"
#include "codegen/library/cublaslt.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

Expr WithOperands(Rewriter& r, std::vector<Value*> operands) {
  return r.Emit(r.node().op, std::move(operands), r.node().attributes, r.root()->type);
}

// After this no kernel has an empty result, and only Concat and Take an empty operand.
Replacement RemoveEmpty(Rewriter& r) {
  const Node& node = r.node();
  if (node.op == Op::kConstant || node.op == Op::kHost) return {};
  const Type& type = r.root()->type;
  if (type.elements() == 0) return r.Constant(Tensor(type.dtype, type.sizes()));
  if (IsConv(node.op) &&
      std::min(r.operand(0)->type.elements(), r.operand(1)->type.elements()) == 0) {
    return Expand(r.root().Literal(0), type.shape);
  }
  if (node.operands.empty() || r.operand(0)->type.elements() != 0) return {};
  if (IsReduce(node.op)) return Expand(r.Constant(ReduceIdentity(node.op, type.dtype)), type.shape);
  if (node.op == Op::kPad) return Expand(r.operand(1), type.shape);
  if (node.op != Op::kMatMul) return {};
  return Expand(node.operands.size() == 3 ? r.operand(2) : r.root().Literal(0), type.shape);
}

// The operands are rounded. Sums, and everything between products, stay in fp32.
Replacement NarrowProduct(Rewriter& r) {
  const DType narrow = r.options().Narrowed(r.operand(0).dtype());
  if (narrow == r.operand(0).dtype() || MeasureProduct(r.node()).k == 1) return {};
  std::vector<Value*> operands = r.node().operands;
  for (const int side : {0, 1}) operands[side] = Convert(r.operand(side), narrow);
  return WithOperands(r, std::move(operands));
}

// An outer product has no sums, so it fuses as elementwise work does.
Replacement ProductAsMul(Rewriter& r) {
  const Node& node = r.node();
  const ProductShape shape = MeasureProduct(node);
  if (shape.k != 1 || !r.options().fuse || node.operands.size() == 3 ||
      node.attributes.alpha != 1 || r.operand(0).dtype() != r.root().dtype() ||
      IsTileProduct(node)) {
    return {};
  }
  const auto as = [&](int side, const Shape& matrix) {
    Shape whole = BatchOf(r.operand(side).shape());
    whole.insert(whole.end(), matrix.begin(), matrix.end());
    return Reshape(r.operand(side), whole);
  };
  return as(0, {shape.m, 1}) * as(1, {1, shape.n});
}

// The library has one batch stride: an operand has the whole batch, or one matrix.
Replacement ExpandBatch(Rewriter& r) {
  const Shape batch = BatchOf(r.root().shape());
  for (const int side : {0, 1}) {
    const Expr operand = r.operand(side);
    const Dim matrices = Product(BatchOf(operand.shape()));
    if (matrices == 1 || matrices == Product(batch)) continue;
    Shape shape = batch;
    shape.insert(shape.end(), {operand.dim(-2), operand.dim(-1)});
    std::vector<Value*> operands = r.node().operands;
    operands[side] = Expand(operand, shape);
    return WithOperands(r, std::move(operands));
  }
  return {};
}

// The library adds a stored row or a full matrix, and no row in fp64.
Replacement FitAddend(Rewriter& r) {
  if (r.node().operands.size() < 3) return {};
  const Expr addend = r.operand(2);
  const Type& type = r.root()->type;
  if (addend->type.elements() == type.elements()) return {};
  if (!IsBias(addend.shape(), type.shape) || type.dtype == DType::kF64) {
    return WithOperands(r, {r.operand(0), r.operand(1)}) + addend;
  }
  if (Product(addend.shape()) == type.shape.back()) return {};
  return WithOperands(
      r, {r.operand(0), r.operand(1), Expand(Reshape(addend, {}), {type.shape.back()})});
}

// A generated product is a reduction, which may have to be split like any other.
Replacement ProductAsReduction(Rewriter& r) {
  const Node& node = r.node();
  const ProductShape shape = MeasureProduct(node);
  if (UsesLibrary(node, r.options()) || IsTileProduct(node) ||
      shape.k.constant() <= RowCapacity(r.options().device)) {
    return {};
  }
  const auto factor = [&](int side, bool k_is_last) {
    Expr x = Convert(r.operand(side), Widened(r.operand(side).dtype()));
    Ints order = Range(0, x.rank());
    if (!k_is_last) std::swap(order.end()[-2], order.back());
    x = Transpose(x, order);
    Shape spaced = x.shape();
    spaced.insert(spaced.end() - (side == 0 ? 1 : 2), 1);
    return Reshape(x, spaced);
  };
  const Expr terms =
      factor(0, !node.attributes.transpose_a) * factor(1, node.attributes.transpose_b);
  Expr sum = Reshape(Reduce(Op::kReduceSum, terms, {-1}), r.root().shape());
  if (node.attributes.alpha != 1) sum = sum * node.attributes.alpha;
  sum = Convert(sum, r.root().dtype());
  return node.operands.size() == 3 ? sum + r.operand(2) : sum;
}

// A length near `target` that divides `total` and suits vector loads, or else `target`.
int64_t ChunkLength(int64_t total, int64_t target) {
  for (int64_t length = target; length >= target / 4; length -= 8) {
    if (total % length == 0) return length;
  }
  return target;
}

// A row that does not fit on chip is reduced in chunks, and their results are reduced again.
Replacement SplitReduction(Rewriter& r) {
  const Op op = r.node().op;
  const Ints& axes = r.node().attributes.axes;
  const ReduceMaps maps = SplitAxes(r.operand(0)->type.sizes(), axes);
  const int64_t rows = maps.kept.extent();
  const int64_t columns = maps.reduced.extent();
  const bool strided = !maps.kept.axes.empty() && maps.kept.axes.back().stride == 1 &&
                       maps.kept.axes.back().extent >= kMinCoalescedRun;
  if (columns <= (strided ? kStridedRowCapacity : RowCapacity(r.options().device))) return {};

  Ints order = Range(0, r.operand(0).rank());
  std::ranges::stable_partition(order,
                                [&](int64_t axis) { return std::ranges::count(axes, axis) == 0; });
  const DType dtype = r.root().dtype();
  const Expr matrix =
      Reshape(Transpose(Convert(r.operand(0), Widened(dtype)), order), {rows, columns});
  const int64_t length = ChunkLength(columns, strided ? 256 : 8192);
  const int64_t chunks = CeilDiv(columns, length);
  const Expr identity = r.Constant(ReduceIdentity(op, matrix.dtype()));
  Expr split = Reshape(Pad(matrix, {0, 0}, {0, chunks * length - columns}, identity),
                       {rows, chunks, length});
  // Neighbouring rows of the first kernel must stay neighbours in memory.
  if (strided) split = Transpose(split, {1, 0, 2});
  const Expr total = Reduce(op, Reduce(op, split, {2}), {strided ? 0 : 1});
  return Reshape(Convert(total, dtype), r.root().shape());
}

}  // namespace

Rule NarrowProductRule() { return {"narrow-product", {Op::kMatMul}, NarrowProduct}; }

std::vector<Rule> LegalizingRules() {
  return {
      {"remove-empty", {}, RemoveEmpty},
      {"product-as-mul", {Op::kMatMul}, ProductAsMul},
      NarrowProductRule(),
      {"expand-batch", {Op::kMatMul}, ExpandBatch},
      ProductAsTilesRule(),
      ReduceInTilesRule(),
      {"fit-addend", {Op::kMatMul}, FitAddend},
      {"product-as-reduction", {Op::kMatMul}, ProductAsReduction},
      {"split-reduction",
       {Op::kReduceSum, Op::kReduceProd, Op::kReduceMax, Op::kReduceMin},
       SplitReduction},
  };
}

}  // namespace opf
