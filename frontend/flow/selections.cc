// Operators that select as many elements as their data calls for.
#include "ir/eval/selections.h"

#include <algorithm>

#include "frontend/flow/flow.h"
#include "ir/eval/primitives.h"

namespace opf {
namespace {

Expr Numbers(const FlowNode& node, size_t index) {
  const Expr x = node.importer.Sized(node.tensor(index));
  if (!IsComputable(x.dtype())) throw Unsupported("the type ", x.dtype(), " is not supported");
  return x;
}

Expr Flattened(Expr x) { return Reshape(x, {Product(x.shape())}); }

Expr NonZeroOf(const FlowNode& node, Expr x) {
  const auto find = [](const std::vector<Tensor>& operands) {
    const Ints flags = operands[0].ToVector<int64_t>();
    return std::vector{
        EvaluateNonZero(operands[0], std::ssize(flags) - std::ranges::count(flags, 0))};
  };
  return node.builder().Wrap(
      node.importer.HostOfUnknownSizes("NonZero", {Cast(x, DType::kBool)}, 1, find)[0]);
}

Items NonZero(FlowNode& node) { return {Item(NonZeroOf(node, Numbers(node, 0)))}; }

// Only the condition goes to the host.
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
  const int64_t limit = node.has_input(2) ? node.Number(node.tensor(2)) : 0;
  const auto select = [rule, limit](const std::vector<Tensor>& operands) {
    Ints sizes = operands[1].sizes();
    if (sizes.size() != 3 || operands[0].sizes() != Ints{sizes[0], sizes[2], 4}) {
      throw InvalidInput("the boxes ", operands[0].type(), " do not fit the scores ",
                         operands[1].type());
    }
    sizes[2] = std::clamp<int64_t>(limit, 0, sizes[2]);
    const Ints kept = EvaluateSuppress(operands[0], operands[1], rule, sizes).ToVector<int64_t>();
    Ints rows;
    for (int64_t i = 0; i < std::ssize(kept); ++i) {
      if (kept[i] >= 0)
        rows.insert(rows.end(), {i / sizes[2] / sizes[1], i / sizes[2] % sizes[1], kept[i]});
    }
    return std::vector{Tensor::Of(DType::kI64, {std::ssize(rows) / 3, 3}, rows)};
  };
  return {node.importer.HostOfUnknownSizes("NonMaxSuppression", {boxes, scores}, 1, select)[0]};
}

}  // namespace

FlowRules SelectionRules() {
  return {{"NonZero", NonZero},
          {"Compress", Compress},
          {"Unique", Unique},
          {"NonMaxSuppression", NonMaxSuppression}};
}

}  // namespace opf
