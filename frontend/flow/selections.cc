// Operators that select as many elements as their data calls for.
#include "ir/eval/selections.h"

#include <algorithm>

#include "frontend/flow/flow.h"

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

Items Unique(FlowNode& node) {
  const Expr x = node.attributes.Has("axis") ? Numbers(node, 0) : Flattened(Numbers(node, 0));
  const int64_t axis = x.Axis(node.attributes.Int("axis", 0));
  const auto find = [axis, sorted = node.attributes.Flag("sorted", true)](const auto& operands) {
    return UniqueSlices(operands[0], axis, sorted);
  };
  const std::vector<Value*> found = node.importer.HostOfUnknownSizes("Unique", {x}, 3, find);
  return {node.importer.Apply("Gather", {x, found[0]}, axis), found[0], found[1], found[2]};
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
