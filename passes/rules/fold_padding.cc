// conv(pad(x, 0)) = conv(x) with more padding. In a file both are composites, and in a plan
// primitives.
#include "frontend/import/onnx_op.h"
#include "frontend/import/spell.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

// The zeros that `node` puts before each spatial axis, and then those after each, as ONNX's `pads`.
std::optional<Ints> SpatialZeroPads(const Node& node) {
  const Node* pad = &node;
  if (IsOnnx(node, "Pad")) {
    const Graph& body = *node.body();
    pad = body.outputs()[0]->producer;
    if (pad->op == Op::kPad && pad->operands[0] != body.inputs()[0]) return std::nullopt;
  }
  if (pad->op != Op::kPad || !pattern::Exactly(0)(pad->operands[1])) return std::nullopt;
  const Shape& shape = node.operands[0]->shape();
  const size_t spatial = shape.size() - 2;
  Ints pads(2 * spatial);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim& before = pad->pad().before[axis];
    const Dim after = node.result()->shape()[axis] - shape[axis] - before;
    if (!before.is_constant() || !after.is_constant() || (axis < 2 && before + after != 0) ||
        shape[axis] == 0)
      return std::nullopt;
    if (axis < 2) continue;
    pads[axis - 2] = before.constant();
    pads[axis - 2 + spatial] = after.constant();
  }
  return pads;
}

Replacement PaddedComposite(Rewriter& r, const std::vector<Value*>& operands, Ints pads) {
  const OnnxOp op(*r.node().spelling()->proto, 0, r, {});
  if (op.String("auto_pad", "NOTSET") != "NOTSET") return {};
  const size_t spatial = pads.size() / 2;
  const Ints own = op.IntList("pads", Ints(pads.size(), 0));
  const Ints dilations = op.IntList("dilations", Ints(spatial, 1));
  for (size_t i = 0; i < spatial; ++i) {
    pads[i] += own[i];
    pads[i + spatial] += own[i + spatial];
    // Padding alone would fill a window, and runtimes refuse to convolve an empty image.
    const Dim reach = (operands[1]->shape()[i + 2] - 1) * dilations[i];
    if (!operands[0]->shape()[i + 2].is_constant() &&
        !(reach - pads[i] - pads[i + spatial]).IsNonNegative())
      return {};
  }
  return Respell(r, r.options().opset, r.node(), operands, {{"pads", pads}});
}

Replacement FoldPadding(Rewriter& r) {
  const Node& conv = r.node();
  const bool is_primitive = conv.op == Op::kConv && conv.operands.size() == 2;
  if (!is_primitive && !IsOnnx(conv, "Conv")) return {};
  const Node& pad = *conv.operands[0]->producer;
  const std::optional<Ints> pads = SpatialZeroPads(pad);
  if (!pads) return {};
  std::vector<Value*> operands = conv.operands;
  r.Absorb(std::exchange(operands[0], pad.operands[0]));
  if (!is_primitive) return PaddedComposite(r, operands, *pads);
  attr::Conv attributes = conv.conv();
  for (size_t axis = 0; axis < attributes.pads.size(); ++axis)
    attributes.pads[axis] = attributes.pads[axis] + (*pads)[axis];
  return r.Emit(Op::kConv, std::move(operands), std::move(attributes), r.root()->type);
}

}  // namespace

Rule PadIntoLayerRule() { return {"pad-into-layer", {Op::kComposite}, FoldPadding}; }

Rule PadIntoConvRule() { return {"pad-into-conv", {Op::kConv}, FoldPadding}; }

}  // namespace opf
