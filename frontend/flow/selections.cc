// Operators that select as many elements as their data calls for.
#include "ir/eval/selections.h"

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
  const auto find = [](const std::vector<Tensor>& operands) {
    return std::vector{NonZeroIndices(operands[0])};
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
  Suppression rule{.centered = node.attributes.Flag("center_point_box")};
  if (node.has_input(2)) rule.max_per_class = node.Number(node.tensor(2));
  if (node.has_input(3)) rule.iou_threshold = node.Number<double>(node.tensor(3));
  if (node.has_input(4)) rule.score_threshold = node.Number<double>(node.tensor(4));
  const auto select = [rule](const std::vector<Tensor>& operands) {
    return std::vector{SelectBoxes(operands[0], operands[1], rule)};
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
