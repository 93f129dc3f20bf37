// Operators that select as many elements as their data calls for.
#include <algorithm>
#include <array>

#include "frontend/flow/flow.h"
#include "frontend/lowerings/families.h"

namespace opf {
namespace {

Expr Numbers(const FlowNode& node, size_t index) {
  const Expr x = node.importer.Sized(node.tensor(index));
  if (!IsComputable(x.dtype())) throw Unsupported("the type ", x.dtype(), " is not supported");
  return x;
}

Expr Flattened(Expr x) { return Reshape(x, {Product(x.shape())}); }

Expr NonZeroOf(const FlowNode& node, Expr x) {
  return node.builder().Wrap(node.importer.FindNonZero(x));
}

Items NonZero(FlowNode& node) { return {Item(NonZeroOf(node, Numbers(node, 0)))}; }

Items Compress(FlowNode& node) {
  const Expr x = node.attributes.Has("axis") ? Numbers(node, 0) : Flattened(Numbers(node, 0));
  const Expr condition = Numbers(node, 1);
  if (condition.rank() != 1) throw InvalidInput("its condition is ", condition->type);
  const Expr kept = Flattened(NonZeroOf(node, condition));
  return {node.importer.Apply("Gather", {x, kept}, x.Axis(node.attributes.Int("axis", 0)))};
}

Expr TakeInRows(Expr rows, Expr positions) { return Take(rows, ElementCoordinates(positions, -1)); }

Expr StableOrder(Expr rows) { return TopK(rows, rows.dim(-1), /*largest=*/false); }

// Rows in ascending order. NaN comes last and equals itself.
struct SortedRows {
  Expr order;
  Expr is_first;  // Among equal elements, in that order.
  Expr ranks;     // For each element in its own place, how many distinct ones are smaller.
};

SortedRows Sort(const FlowNode& node, Expr rows) {
  Builder& builder = node.builder();
  const Expr order = StableOrder(rows);
  const Expr sorted = TakeInRows(rows, order);
  const Expr place = Expand(Positions(rows, -1), rows.shape());
  const Expr before = TakeInRows(sorted, Apply(Op::kMax, place - 1, 0));
  Expr repeats = Apply(Op::kEqual, sorted, before);
  if (IsFloat(rows.dtype())) repeats = Apply(Op::kOr, repeats, Apply(Op::kIsNaN, before));
  const Expr is_first = Apply(Op::kOr, Apply(Op::kNot, repeats), Apply(Op::kEqual, place, 0));
  const Expr firsts_so_far =
      builder.Wrap(node.importer.Apply("CumSum", {Cast(is_first, DType::kI64), builder.Size(-1)}));
  return {order, is_first, TakeInRows(firsts_so_far - 1, StableOrder(order))};
}

// One key for each slice along `axis`, in the slices' lexicographic order. Each round joins the
// ranks of two neighbouring elements.
Expr KeysOfSlices(const FlowNode& node, Expr x, int64_t axis) {
  const Dim& count = x.dim(axis);
  const Expr moved = MoveAxis(x.dtype() == DType::kBool ? Cast(x, DType::kI32) : x, axis, -1);
  int64_t width = Product(DimsOf(moved, 0, x.rank() - 1)).constant();
  if (width == 0) return Expand(node.builder().Size(0), {count});
  Expr keys = Reshape(moved, {width, count});
  for (; width > 1; width = CeilDiv(width, 2)) {
    const Expr ranks = PadAxis(Sort(node, keys).ranks, 0, 0, width % 2, node.builder().Size(0));
    const auto half = [&](int64_t first) { return Slice(ranks, 0, first, CeilDiv(width, 2), 2); };
    keys = half(0) * node.builder().Size(count) + half(1);
  }
  return Reshape(keys, {count});
}

Items Unique(FlowNode& node) {
  Builder& builder = node.builder();
  const Expr x = node.attributes.Has("axis") ? Numbers(node, 0) : Flattened(Numbers(node, 0));
  const int64_t axis = x.Axis(node.attributes.Int("axis", 0));
  auto [order, is_first, inverse] = Sort(node, KeysOfSlices(node, x, axis));
  const Expr found = NonZeroOf(node, is_first);
  const Expr starts = Flattened(found);
  const Expr bounds = Concat({starts, builder.Dims({x.dim(axis)}, {1})}, 0);
  Expr firsts = Take(order, {starts});
  Expr counts = Slice(bounds, 0, 1, starts.dim(0)) - starts;
  if (!node.attributes.Flag("sorted", true)) {
    const Expr as_they_appear = StableOrder(firsts);
    firsts = Take(firsts, {as_they_appear});
    counts = Take(counts, {as_they_appear});
    inverse = Take(StableOrder(as_they_appear), {inverse});
  }
  std::array<Value*, 3> results = {firsts, inverse, counts};
  for (Value*& result : results) {
    if (found->constant() != nullptr) result = node.importer.Know(result);
  }
  return {node.importer.Apply("Gather", {x, results[0]}, axis), results[0], results[1], results[2]};
}

Items NonMaxSuppression(FlowNode& node) {
  const Expr boxes = Numbers(node, 0);
  const Expr scores = Numbers(node, 1);
  attr::Suppress rule{.centered = node.attributes.Flag("center_point_box"),
                      .iou_threshold = node.has_input(3) ? node.Number<double>(node.tensor(3)) : 0,
                      .drops_low_scores = node.has_input(4)};
  if (node.has_input(4)) rule.score_threshold = node.Number<double>(node.tensor(4));
  const int64_t limit =
      std::clamp<int64_t>(node.has_input(2) ? node.Number(node.tensor(2)) : 0, 0, INT32_MAX);
  const bool has_sizes = boxes->type.is_static() && scores->type.is_static();
  if (scores.rank() != 3 || (has_sizes && boxes.shape() != Shape{scores.dim(0), scores.dim(2), 4}))
    throw InvalidInput("the boxes ", boxes->type, " do not fit the scores ", scores->type);
  const Type type{DType::kI64, {scores.dim(0), scores.dim(1), Min(scores.dim(2), limit)}};
  const Expr selected = node.builder().Emit(
      Op::kSuppress, {boxes, scores, TopK(scores, scores.dim(2), /*largest=*/true)}, rule, type);
  node.importer.ReadLater(selected);
  const Expr places = NonZeroOf(node, Apply(Op::kGreaterOrEqual, selected, 0));
  std::vector<Expr> columns = Unstack(places, 0);
  columns[2] = Take(selected, columns);
  const Expr rows = Stack(columns, 1);
  return {places->constant() != nullptr ? node.importer.Know(rows) : static_cast<Value*>(rows)};
}

}  // namespace

FlowRules SelectionRules() {
  return {{"NonZero", NonZero},
          {"Compress", Compress},
          {"Unique", Unique},
          {"NonMaxSuppression", NonMaxSuppression}};
}

}  // namespace opf
