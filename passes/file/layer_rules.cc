#include <algorithm>
#include <cmath>
#include <ranges>

#include "frontend/import/onnx_op.h"
#include "frontend/import/spell.h"
#include "ir/eval/evaluator.h"
#include "passes/file/file_rules.h"
#include "passes/file/layer.h"
#include "passes/linear/pooled_product.h"
#include "passes/pattern.h"

namespace opf {
namespace {

using namespace pattern;

struct AffineNode {
  Value* x;
  ChannelMap map;
  // Whether x is known not to be large beside its spread, so that no product of it cancels.
  bool is_centered;
};

std::optional<AffineNode> AsBatchNorm(Builder& builder, const Node& node) {
  constexpr double kMostDeviations = 2;
  const OnnxOp op(*node.attributes.spelling->proto, 0, builder, {});
  const Shape channels = {node.result()->shape()[1]};
  const auto is_vector = [&](const Value* operand) {
    return operand->constant() != nullptr && operand->shape() == channels;
  };
  if (op.Flag("training_mode") || node.results.size() > 1 ||
      !std::all_of(node.operands.begin() + 1, node.operands.end(), is_vector))
    return std::nullopt;
  const auto numbers = [&](int index) {
    return node.operands[index]->constant()->ToVector<double>();
  };
  AffineNode affine{node.operands[0], {numbers(1), numbers(2)}, true};
  const std::vector<double> means = numbers(3);
  const std::vector<double> variances = numbers(4);
  for (size_t i = 0; i < means.size(); ++i) {
    const double deviation = std::sqrt(variances[i] + op.Float("epsilon", 1e-5F));
    affine.map.scale[i] /= deviation;
    affine.map.shift[i] -= means[i] * affine.map.scale[i];
    affine.is_centered &= std::abs(means[i]) <= kMostDeviations * deviation;
  }
  return affine;
}

// The operand that is not a constant, if `node` might be affine in it.
Value* AffineOperand(const Node& node) {
  if (IsOnnx(node, "BatchNormalization")) return node.operands[0];
  if (node.op != Op::kAdd && node.op != Op::kSub && node.op != Op::kMul && node.op != Op::kDiv)
    return nullptr;
  const size_t side = Info(node.op).commutative && node.operands[0]->constant() != nullptr ? 1 : 0;
  Value* x = node.operands[side];
  return node.operands[1 - side]->constant() != nullptr && x->type == node.result()->type ? x
                                                                                          : nullptr;
}

std::optional<AffineNode> AsAffine(Builder& builder, const Node& node, int axis) {
  Value* x = AffineOperand(node);
  if (x == nullptr) return std::nullopt;
  if (node.op == Op::kComposite) return axis == 1 ? AsBatchNorm(builder, node) : std::nullopt;
  auto numbers = AlongChannels(node.operands[node.operands[0] == x ? 1 : 0], x->type, axis);
  if (!numbers) return std::nullopt;
  for (double& number : *numbers) {
    if (node.op == Op::kSub) number = -number;
    if (node.op == Op::kDiv) number = 1 / number;
  }
  if (node.op == Op::kMul || node.op == Op::kDiv)
    return AffineNode{x, {*numbers, std::vector(numbers->size(), 0.0)}, true};
  return AffineNode{x, {std::vector(numbers->size(), 1.0), *numbers}, false};
}

bool SharesWeights(const Layer& layer) { return layer.node().operands[1]->users.size() > 1; }
constexpr std::string_view kSharedWeights = "the weights are read elsewhere too";

// (w x + b) * s + t = (w s) x + (b s + t)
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
  if (scales && SharesWeights(*layer)) return r.Decline(std::string(kSharedWeights));
  return layer->Between(r, layer->input(), ChannelMap::Identity(layer->inputs()), affine->map);
}

// w (x * s + t) + b = (w s) x + (w t + b)
Replacement AffineBeforeLayer(Rewriter& r) {
  if (r.node().operands.size() < 2 || r.operand(0)->users.size() > 1) return {};
  const Node& before = *r.operand(0)->producer;
  // In a plan, a plain scale is free in the kernel that computes the input.
  if (AffineOperand(before) == nullptr || (!r.options().portable && before.op != Op::kComposite))
    return {};
  const std::optional<Layer> layer = Layer::Of(r.root());
  const auto affine = layer ? AsAffine(r, before, layer->channel_axis()) : std::nullopt;
  if (!affine || (!affine->is_centered && before.op != Op::kComposite)) return {};
  r.Absorb(r.operand(0));
  if (!affine->is_centered)
    return r.Decline("the input's mean is so large that the sums would cancel");
  if (SharesWeights(*layer)) return r.Decline(std::string(kSharedWeights));
  if (affine->map.shifts() && !layer->MeetsEveryTap())
    return r.Decline("the padding would not be shifted as the input is");
  return layer->Between(r, affine->x, affine->map, ChannelMap::Identity(layer->outputs()));
}

// v (w x + a) + b = (v w) x + (v a + b), where v works on each position by itself.
Replacement MergeLayers(Rewriter& r) {
  constexpr double kMostOperations = 0x1p33;  // It is computed here, on the CPU.
  if (r.node().operands.size() < 2 || r.operand(0)->users.size() > 1) return {};
  const std::optional<Layer> first = Layer::Of(r.operand(0));
  const std::optional<Layer> second = first ? Layer::Of(r.root()) : std::nullopt;
  if (!second || (first->conv() == nullptr) != (second->conv() == nullptr)) return {};
  Shape shape = first->result()->shape();
  shape[first->channel_axis()] = second->outputs();
  if (first->groups() > 1 || second->groups() > 1 || second->taps() > 1 ||
      !second->MeetsEveryTap() || shape != r.root().shape())
    return {};
  const int64_t depth = first->inputs() * first->taps();
  const int64_t middle = first->outputs();
  const int64_t outputs = second->outputs();
  // A bottleneck is the cheaper form.
  if (depth * outputs >= middle * (depth + outputs)) return {};
  r.Absorb(r.operand(0));
  r.Absorb(first->node().result());
  if (SharesWeights(*first) || SharesWeights(*second))
    return r.Decline(std::string(kSharedWeights));
  if (CountElements({depth, middle, outputs}) > kMostOperations)
    return r.Decline("the weights are too large to multiply while compiling");
  const Tensor outer = Tensor::Of(DType::kF64, {outputs, middle}, second->Weights());
  const auto times = [&](const std::vector<double>& inner, int64_t columns) {
    return EvaluatePrimitive(Op::kMatMul, {},
                             {outer, Tensor::Of(DType::kF64, {middle, columns}, inner)},
                             {DType::kF64, {outputs, columns}})
        .ToVector<double>();
  };
  const std::vector<double> weights = times(first->Weights(), depth);
  std::vector<double> bias = second->Bias();
  std::ranges::transform(bias, times(first->Bias(), 1), bias.begin(), std::plus());
  const Replacement merged = first->With(r, first->input(), weights, bias);
  return merged.empty() || r.options().portable ? merged : InfinityAsNaN(r.Wrap(merged[0]));
}

Replacement PadIntoLayer(Rewriter& r) {
  const Node& node = r.node();
  if (!IsOnnx(node, "Conv") || !IsOnnx(*node.operands[0]->producer, "Pad")) return {};
  const Graph& body = *node.operands[0]->producer->attributes.body;
  const Node& pad = *body.outputs()[0]->producer;
  if (pad.op != Op::kPad || pad.operands[0] != body.inputs()[0] || !Exactly(0)(pad.operands[1]))
    return {};
  const Expr x = r.Wrap(node.operands[0]->producer->operands[0]);
  const OnnxOp op(*node.attributes.spelling->proto, 0, r, {});
  const int spatial = x.rank() - 2;
  Ints pads = op.IntList("pads", Ints(size_t{2} * spatial, 0));
  if (op.String("auto_pad", "NOTSET") != "NOTSET") return {};
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim& before = pad.attributes.offsets[axis];
    const Dim after = r.operand(0).dim(axis) - x.dim(axis) - before;
    if (!before.is_constant() || !after.is_constant() || (axis < 2 && before + after != 0) ||
        x.dim(axis) == 0)
      return {};
    if (axis < 2) continue;
    pads[axis - 2] += before.constant();
    pads[axis - 2 + spatial] += after.constant();
  }
  std::vector<Value*> operands = node.operands;
  r.Absorb(std::exchange(operands[0], x));
  return Respell(r, r.options().opset, node, operands, {{"pads", pads}});
}

// view(layer) * s = view(layer * s), from where the scale goes into the layer.
Replacement ScaleThroughViews(Rewriter& r) {
  Value* x = AffineOperand(r.node());
  if (x == nullptr || !IsFloat(x->dtype())) return {};
  Tensor scale = *r.node().operands[r.node().operands[0] == x ? 1 : 0]->constant();
  std::vector<const Node*> views;
  for (; x->users.size() == 1 && IsView(x->producer->op); x = x->producer->operands[0]) {
    const Node& view = *views.emplace_back(x->producer);
    Ints sizes = scale.sizes();
    if (scale.elements() == 1) {
      scale = scale.Reshaped({});
      continue;
    }
    if (view.op != Op::kTranspose || std::ranges::max(sizes) != scale.elements()) return {};
    sizes.insert(sizes.begin(), x->type.rank() - sizes.size(), 1);
    Ints before(sizes.size());
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      before[view.attributes.axes[axis]] = sizes[axis];
    scale = scale.Reshaped(before);
  }
  const std::optional<Layer> layer = Layer::Of(x);
  if (views.empty() || x->users.size() > 1 || !layer || SharesWeights(*layer) ||
      (scale.elements() > 1 && scale.sizes()[layer->channel_axis()] == 1))
    return {};
  Expr y = Apply(r.node().op, r.Wrap(x), r.Constant(scale));
  for (const Node* view : views | std::views::reverse) {
    r.set_origins(view->origins);
    y = r.Emit(view->op, {y}, view->attributes, view->result()->type);
  }
  return y;
}

// (a * s) @ (b * t) = (a * s t) @ b. In 16 bits, two roots are what keeps the operands in range.
Replacement MergeOperandScales(Rewriter& r) {
  Value* a = nullptr;
  Value* b = nullptr;
  double s = 0;
  double t = 0;
  if (!IsFloat(r.root().dtype()) || IsHalf(r.root().dtype()) ||
      !Is(Op::kMul, Any(a), Number(s))(r.operand(0)) ||
      !Is(Op::kMul, Any(b), Number(t))(r.operand(1)) || a->type != r.operand(0)->type ||
      b->type != r.operand(1)->type || r.operand(0)->users.size() > 1)
    return {};
  const auto shrinks_a_little = [](double scale) { return scale <= 1 && scale >= 0x1p-10; };
  if (!shrinks_a_little(s) || !shrinks_a_little(t)) return {};
  r.set_origins(r.operand(0)->producer->origins);
  std::vector<Value*> operands = r.node().operands;
  operands[0] = r.Wrap(a) * (s * t);
  r.Absorb(std::exchange(operands[1], b));
  return r.Emit(Op::kMatMul, operands, r.node().attributes);
}

}  // namespace

std::vector<Rule> LayerRulesForPlan() {
  return {
      {"affine-before-layer",
       {Op::kMatMul, Op::kComposite},
       AffineBeforeLayer,
       Numerics::kReorders},
      {"merge-layers", {Op::kMatMul, Op::kComposite}, MergeLayers, Numerics::kReorders},
  };
}

std::vector<Rule> LayerRules() {
  std::vector<Rule> rules = {
      {"affine-after-layer",
       {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kComposite},
       AffineAfterLayer,
       Numerics::kReorders},
      {"pad-into-layer", {Op::kComposite}, PadIntoLayer},
      {"scale-through-views", {Op::kMul, Op::kDiv}, ScaleThroughViews, Numerics::kReorders},
      {"merge-operand-scales", {Op::kMatMul}, MergeOperandScales, Numerics::kReorders},
  };
  std::ranges::move(LayerRulesForPlan(), std::back_inserter(rules));
  return rules;
}

}  // namespace opf
