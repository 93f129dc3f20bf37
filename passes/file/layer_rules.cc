#include <algorithm>
#include <cmath>
#include <ranges>

#include "ir/eval/evaluator.h"
#include "passes/file/file_rules.h"
#include "passes/linear/constant_checks.h"
#include "passes/linear/layer.h"
#include "passes/linear/pooled_layer.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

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
  if (r.options().portable && EndsFusedFormula(before)) return {};
  r.Absorb(r.operand(0));
  if (!affine->is_centered)
    return r.Decline("the input's mean is so large that the sums would cancel");
  if (layer->shares_weights()) return r.Decline(std::string(kSharedWeights));
  if (affine->map.shifts() && !layer->MeetsEveryTap())
    return r.Decline("the padding would not be shifted as the input is");
  return layer->Between(r, affine->x, affine->map, ChannelMap::Identity(layer->outputs()));
}

// Whether the first layer may take an offset from the data before the second multiplies it.
bool CancelsBetween(const Layer& first, const std::vector<double>& inner,
                    const std::vector<double>& outer) {
  const int64_t middle = first.outputs();
  const int64_t depth = std::ssize(inner) / middle;
  std::vector<double> gains(middle);
  std::vector<double> norms(middle);
  for (int64_t i = 0; i < std::ssize(outer); ++i)
    gains[i % middle] = std::max(gains[i % middle], std::abs(outer[i]));
  for (int64_t i = 0; i < std::ssize(inner); ++i) norms[i / depth] += inner[i] * inner[i];
  const std::vector<double> bias = first.Bias();
  for (int64_t i = 0; i < middle; ++i) {
    if (norms[i] > 0 && IsLargeBias(bias[i], std::max(gains[i], 1 / std::sqrt(norms[i]))))
      return true;
  }
  return first.CancelsOffset(ChannelMap::Scale(gains));
}

// The merged weights whose terms all have one sign. Only through those did an infinity stay one.
int64_t CountOneSigned(const std::vector<double>& inner, const std::vector<double>& outer,
                       int64_t middle) {
  const int64_t depth = std::ssize(inner) / middle;
  int64_t count = 0;
  for (int64_t row = 0; row < std::ssize(outer); row += middle) {
    for (int64_t column = 0; column < depth; ++column) {
      const double sign = std::copysign(1.0, outer[row] * inner[column]);
      int64_t i = 0;
      while (i < middle && outer[row + i] * inner[i * depth + column] * sign > 0) ++i;
      if (i == middle) ++count;
    }
  }
  return count;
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
  if (first->shares_weights() || second->shares_weights())
    return r.Decline(std::string(kSharedWeights));
  if (CountElements({depth, middle, outputs}) > kMostOperations)
    return r.Decline("the weights are too large to multiply while compiling");
  const std::vector<double> inner = first->Weights();
  const std::vector<double> outer = second->Weights();
  if (CancelsBetween(*first, inner, outer)) return r.Decline(std::string(kBiasWouldCancel));
  const int64_t one_signed = CountOneSigned(inner, outer, middle);
  const bool restores_nan = one_signed < depth * outputs;
  if (restores_nan) {
    // y - y will make NaN of every infinite result, and in fp16 ordinary data overflows.
    if (one_signed > 0 || r.root().dtype() == DType::kF16)
      return r.Decline("one layer could not tell an infinite result from NaN as the two do");
    const double saved = 2 * CountElements(shape) / static_cast<double>(outputs) *
                         static_cast<double>(middle * (depth + outputs) - depth * outputs);
    if (r.options().portable && saved < kFlopsOfANode) return r.Decline(std::string(kMoreNodes));
  }
  const Tensor left = Tensor::Of(DType::kF64, {outputs, middle}, outer);
  const auto times = [&](const std::vector<double>& right, int64_t columns) {
    return EvaluatePrimitive(Op::kMatMul, attr::MatMul{},
                             {left, Tensor::Of(DType::kF64, {middle, columns}, right)},
                             {DType::kF64, {outputs, columns}})
        .ToVector<double>();
  };
  std::vector<double> bias = second->Bias();
  std::ranges::transform(bias, times(first->Bias(), 1), bias.begin(), std::plus());
  Replacement merged = first->With(r, first->input(), times(inner, depth), bias);
  if (merged.empty() || !restores_nan) return merged;
  const Expr y = r.Wrap(merged[0]);
  return y + (y - y);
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
      before[view.transpose().order[axis]] = sizes[axis];
    scale = scale.Reshaped(before);
  }
  const std::optional<Layer> layer = Layer::Of(x);
  if (views.empty() || x->users.size() > 1 || !layer || layer->shares_weights() ||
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
  // More could make `a` overflow, or lose its digits among the subnormal numbers.
  const auto shrinks_a_little = [](double scale) { return scale <= 1 && scale >= 0x1p-3; };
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
      AffineAfterLayerRule(),
      PadIntoLayerRule(),
      {"scale-through-views", {Op::kMul, Op::kDiv}, ScaleThroughViews, Numerics::kReorders},
      {"merge-operand-scales", {Op::kMatMul}, MergeOperandScales, Numerics::kReorders},
  };
  std::ranges::move(LayerRulesForPlan(), std::back_inserter(rules));
  return rules;
}

}  // namespace opf
