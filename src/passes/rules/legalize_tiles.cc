#include <algorithm>

#include "ir/infer.h"
#include "passes/rules/rules.h"
#include "passes/rules/split_fp32.h"
#include "passes/scalarize.h"
#include "passes/tile_product.h"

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

// Too few tiles to fill the GPU are each cut along K, and a kernel adds the parts in order.
int64_t CountParts(Expr a, int64_t n, bool adding_is_free, const DeviceDescription& device) {
  constexpr int64_t kSmallestTile = 64;
  constexpr int64_t kShortestPart = 512;  // In bytes of a row.
  // Loading this much of each row takes about as long as another kernel does.
  constexpr int64_t kLeastSaved = 2048;
  const int64_t k = a.dim(2).constant();
  const int64_t bytes = k * ByteWidth(a.dtype());
  const int64_t tiles = CeilDiv(a.dim(1).constant(), kSmallestTile) * CeilDiv(n, kSmallestTile);
  int64_t parts = std::min(device.multiprocessors / tiles,
                           bytes / (adding_is_free ? kShortestPart : 2 * kShortestPart));
  while (parts > 1 && k % (parts * kSmallestTile) != 0) --parts;
  if (getenv("X_NO_FREE")) adding_is_free = false;
  return parts > 1 && (adding_is_free || bytes - bytes / parts >= kLeastSaved) ? parts : 1;
}

Expr Multiply(Expr a, Expr b, bool has_tf32_parts, const PassOptions& options) {
  if (options.Splits(a.dtype())) return has_tf32_parts ? Tf32PartsMatMul(a, b) : SplitMatMul(a, b);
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
  int64_t parts = 1;
  if (b.dim(0) == 1) {
    a = Reshape(a, {1, a.dim(0) * a.dim(1), k});
    constexpr int kMostStepsToNorm = 6;
    parts = CountParts(a, b.dim(1).constant(), LeadsToReduction(r.root(), kMostStepsToNorm),
                       r.options().device);
  }
  const auto cut = [&](Expr x) {
    return parts == 1 ? x : Transpose(Reshape(x, {x.dim(1), parts, k / parts}), {1, 0, 2});
  };
  const bool has_tf32_parts =
      ReadsWindows(a, r.options()) ||
      PrefersTf32Parts((a.dim(0) * a.dim(1)).constant(), b.dim(1).constant(), k, r.options());
  Expr sums = Multiply(cut(a), cut(b), has_tf32_parts, r.options());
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
