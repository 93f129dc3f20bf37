#include <algorithm>

#include "codegen/library/cudnn.h"
#include "passes/rules/rules.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

Expr Rebuilt(Rewriter& r, Expr x, Expr weights, const Shape& pads, const Shape& shape) {
  Attributes attributes = r.node().attributes;
  attributes.offsets = pads;
  return r.Emit(r.node().op, {x, weights}, std::move(attributes), {x.dtype(), shape});
}

// cuDNN pads both ends alike, so other padding becomes a Pad before, or a Slice after.
Replacement SeparatePadding(Rewriter& r) {
  if (!SuitsCudnn(r.node(), r.options())) return {};
  const ConvShape conv = ConvShape::Of(r.node());
  if (conv.is_symmetric()) return {};
  const Shape no_pads(conv.pads.size(), 0);
  Shape reach = r.root().shape();  // How far the windows extend, from the first pad on.
  for (size_t axis = 0; axis < conv.pads.size(); ++axis) {
    reach[axis + 2] = (conv.narrow[axis] - 1) * conv.strides[axis] + conv.span(axis);
  }
  // Shifts `x` by the pads, forward or back, and cuts or fills it to `shape`.
  const auto fit = [&](Expr x, int64_t direction, const Shape& shape) {
    for (int axis = 2; axis < x.rank(); ++axis) {
      const int64_t shift = direction * conv.pads[axis - 2];
      Shape before(x.rank(), 0);
      Shape after(x.rank(), 0);
      before[axis] = Max(shift, 0);
      after[axis] = Max(shape[axis] - shift - x.dim(axis), 0);
      x = Slice(Pad(x, before, after, x.Literal(0)), axis, Max(-shift, 0), shape[axis]);
    }
    return x;
  };
  if (conv.transposed)
    return fit(Rebuilt(r, r.operand(0), r.operand(1), no_pads, reach), -1, r.root().shape());
  return Rebuilt(r, fit(r.operand(0), 1, reach), r.operand(1), no_pads, r.root().shape());
}

Replacement AvoidFaultyKernels(Rewriter& r) {
  const DType dtype = r.root().dtype();
  if (!IsHalf(dtype) || !SuitsCudnn(r.node(), r.options()) ||
      MayUseTensorCores(ConvShape::Of(r.node()), r.options().device)) {
    return {};
  }
  return Convert(Rebuilt(r, Convert(r.operand(0), DType::kF32), Convert(r.operand(1), DType::kF32),
                         r.node().attributes.offsets, r.root().shape()),
                 dtype);
}

// Where the image has its channels last, neighbouring threads want the weights of neighbouring
// ones.
Replacement DepthwiseChannelsLast(Rewriter& r) {
  const Node& image = *r.operand(0)->producer;
  const Expr weights = r.operand(1);
  if (!IsShortDepthwise(r.node()) || SuitsCudnn(r.node(), r.options()) ||
      image.op != Op::kTranspose || image.attributes.axes[1] != weights.rank() - 1 ||
      weights->constant() == nullptr) {
    return {};
  }
  Ints to_last = Range(0, weights.rank());
  Ints back = to_last;
  std::ranges::rotate(to_last, to_last.begin() + 1);
  std::ranges::rotate(back, back.end() - 1);
  Node& view =
      r.EmitNode(Op::kTranspose, {Transpose(weights, to_last)}, {.axes = back}, {weights->type});
  return Rebuilt(r, r.operand(0), r.Wrap(view.result()), r.node().attributes.offsets,
                 r.root().shape());
}

}  // namespace

std::vector<Rule> ConvLegalizingRules() {
  return {
      {"depthwise-channels-last", {Op::kConv}, DepthwiseChannelsLast},
      {"separate-padding", {Op::kConv, Op::kConvTranspose}, SeparatePadding},
      {"avoid-faulty-cudnn-kernels", {Op::kConv, Op::kConvTranspose}, AvoidFaultyKernels},
  };
}

}  // namespace opf
