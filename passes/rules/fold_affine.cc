// (w x + b) * s + t = (w s) x + (b s + t). This is BatchNorm, and any scale or bias after a layer.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "ir/graph/convolution.h"
#include "passes/linear/constant_checks.h"
#include "passes/linear/layer.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

// A file takes one step at a time, and holds the new weights.
Replacement AffineAfterLayer(Rewriter& r) {
  Value* x = AffineOperand(r.node());
  const std::optional<Layer> layer = x == nullptr ? std::nullopt : Layer::Of(x);
  if (!layer || x->users.size() > 1) return {};
  const std::optional<AffineNode> affine = AsAffine(r, r.node(), layer->channel_axis());
  if (!affine) return {};
  const bool scales = affine->map.scales();
  // This is how such a matmul is given its bias.
  if (!scales && !layer->has_bias() && layer->conv() == nullptr) return {};
  r.Absorb(x);
  r.Absorb(layer->node().result());
  if (scales && layer->shares_weights()) return r.Decline(std::string(kSharedWeights));
  if ((scales || layer->has_bias()) && layer->CancelsOffset(affine->map))
    return r.Decline(std::string(kBiasWouldCancel));
  return layer->Between(r, layer->input(), ChannelMap::Identity(layer->inputs()), affine->map);
}

struct AffineRun {
  Value* sums;
  ChannelMap map;
  std::vector<const Value*> steps;
  int operations = 0;
};

// What lies between a convolution and `value`, if it is affine and nothing else reads it.
std::optional<AffineRun> AffineBehind(Builder& builder, Value* value, int steps_left) {
  const Node& node = *value->producer;
  if (IsConv(node.op) && node.operands.size() == 2)
    return AffineRun{value, ChannelMap::Identity(value->shape()[1].constant()), {value}};
  Value* operand = node.op == Op::kConvert ? node.operands[0] : AffineOperand(node);
  if (steps_left == 0 || operand == nullptr || operand->users.size() > 1) return std::nullopt;
  std::optional<AffineRun> run = AffineBehind(builder, operand, steps_left - 1);
  if (!run) return std::nullopt;
  run->steps.push_back(value);
  if (node.op == Op::kConvert) return run;
  const std::optional<AffineNode> step = AsAffine(builder, node, 1);
  if (!step) return std::nullopt;
  run->map = run->map.Then(step->map);
  ++run->operations;
  return run;
}

// Weights that are not known might be those of an identity.
bool CancelsOffset(const AffineRun& run) {
  if (const std::optional<Layer> layer = Layer::Of(run.sums)) return layer->CancelsOffset(run.map);
  return !std::ranges::equal(run.map.offset, run.map.scale, std::not_fn(IsLargeBias));
}

// fp16 has so little range that scaling must not shrink the weights much, or overflow them, or
// overflow sums that the shift would have brought back.
bool KeepsRange(const Tensor& weights, const ChannelMap& map) {
  const bool is_f16 = weights.dtype() == DType::kF16;
  const auto magnitude = [](double value) { return std::abs(value); };
  const auto [least, most] = std::ranges::minmax(map.scale | std::views::transform(magnitude));
  const double largest = LargestMagnitude(weights);
  if (most > 0x1p20) return false;
  if (is_f16) {
    return least >= 0x1p-4 && largest * most < 0x1p15 &&
           std::ranges::max(map.shift | std::views::transform(magnitude)) <= 0x1p10;
  }
  return least >= 0x1p-20 && largest * most < 0x1p126 &&
         (largest == 0 || largest * least > 0x1p-110);
}

Expr ScaledWeights(Rewriter& r, const Node& conv, const std::vector<double>& scale) {
  const ConvShape shape = ConvShape::Of(conv);
  const Expr weights = r.Wrap(conv.operands[1]);
  const DType wide = Widened(weights.dtype());
  const int64_t outer = shape.transposed ? shape.input_channels() : 1;
  const Expr grouped =
      Reshape(Convert(weights, wide), {shape.groups, outer, shape.output_channels(),
                                       weights->type.elements() / outer / std::ssize(scale)});
  const Expr factors =
      r.Constant(Tensor::Of(wide, {shape.groups, 1, shape.output_channels(), 1}, scale));
  return Reshape(Convert(grouped * factors, weights.dtype()), weights.shape());
}

// A plan takes all steps at once, and scales the weights on the device when it loads.
Replacement AffineIntoConv(Rewriter& r) {
  constexpr int kMostSteps = 16;
  const Type& type = r.root()->type;
  const auto continues = [&](Node* user) {
    return IsElementwise(user->op) && AffineBehind(r, user->result(), kMostSteps);
  };
  if (!IsFloat(type.dtype) || type.rank() < 3) return {};
  const std::optional<AffineRun> affine = AffineBehind(r, r.root(), kMostSteps);
  if (!affine || std::ranges::any_of(r.root()->users, continues)) return {};
  const Node& conv = *affine->sums->producer;
  const ChannelMap& map = affine->map;
  const bool scales = map.scales();
  const bool shifts = map.shifts();
  const Tensor* weights = conv.operands[1]->constant();
  const bool folds = scales && weights != nullptr && weights->dtype() == affine->sums->dtype() &&
                     weights->elements() > 0 && KeepsRange(*weights, map);
  if (affine->operations <= (scales && !folds ? 1 : 0) + (shifts ? 1 : 0)) return {};

  Ints per_channel(type.rank() - 1, 1);
  per_channel[0] = std::ssize(map.scale);
  const DType wide = Widened(affine->sums->dtype());
  const auto is_representable = [&](double number) {
    return number == 0 || std::isnormal(RoundTo(wide, number));
  };
  if (!std::ranges::all_of(map.scale, is_representable) ||
      !std::ranges::all_of(map.shift, is_representable))
    return r.Decline("the merged scale or bias would not be a normal number");
  for (const Value* step : affine->steps) r.Absorb(step);
  if (CancelsOffset(*affine)) return r.Decline(std::string(kBiasWouldCancel));
  Expr result = r.Emit(
      conv.op,
      {conv.operands[0], folds ? ScaledWeights(r, conv, map.scale) : r.Wrap(conv.operands[1])},
      conv.attributes, affine->sums->type);
  result = Convert(result, wide);
  if (scales && !folds) result = result * r.Constant(Tensor::Of(wide, per_channel, map.scale));
  if (shifts) result = result + r.Constant(Tensor::Of(wide, per_channel, map.shift));
  return Convert(result, type.dtype);
}

}  // namespace

Rule AffineAfterLayerRule() {
  return {"affine-after-layer",
          {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kComposite},
          AffineAfterLayer,
          Numerics::kReorders};
}

Rule AffineIntoConvRule() {
  return {"affine-into-conv",
          {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kConvert},
          AffineIntoConv,
          Numerics::kReorders};
}

}  // namespace opf
