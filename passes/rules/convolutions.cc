// Padding, scales and biases that become part of a convolution, for a plan. A file keeps its
// convolutions closed, so none of these meets one there.
#include <algorithm>
#include <cmath>

#include "ir/graph/convolution.h"
#include "passes/file/layer.h"
#include "passes/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

// conv(pad(x, 0)) = conv(x) with more padding
Replacement PadIntoConv(Rewriter& r) {
  const Node& pad = *r.operand(0)->producer;
  if (pad.op != Op::kPad || r.node().operands.size() != 2 || !Exactly(0)(pad.operands[1]))
    return {};
  const Expr x = r.Wrap(pad.operands[0]);
  if (x.dim(0) != r.operand(0).dim(0) || x.dim(1) != r.operand(0).dim(1) || Product(x.shape()) == 0)
    return {};
  Attributes attributes = r.node().attributes;
  for (size_t axis = 0; axis < attributes.offsets.size(); ++axis)
    attributes.offsets[axis] = attributes.offsets[axis] + pad.attributes.offsets[axis + 2];
  r.Absorb(pad.result());
  return r.Emit(Op::kConv, {x, r.operand(1)}, std::move(attributes), r.root()->type);
}

// sums * scale + shift, with a number for each channel.
struct Affine {
  Value* sums = nullptr;
  std::vector<double> scale, shift;
  std::vector<const Value*> steps;
  int operations = 0;

  void Then(Op op, const std::vector<double>& numbers) {
    ++operations;
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (op == Op::kAdd || op == Op::kSub) {
        shift[i] += op == Op::kAdd ? numbers[i] : -numbers[i];
      } else {
        const double factor = op == Op::kMul ? numbers[i] : 1 / numbers[i];
        scale[i] *= factor;
        shift[i] *= factor;
      }
    }
  }
};

// What lies between a convolution and `value`, if it is affine and nothing else reads it.
std::optional<Affine> AffineBehind(Value* value, int steps_left) {
  const Node& node = *value->producer;
  if (IsConv(node.op) && node.operands.size() == 2) {
    const int64_t channels = value->shape()[1].constant();
    return Affine{value, std::vector(channels, 1.0), std::vector(channels, 0.0), {value}};
  }
  const bool is_affine =
      node.op == Op::kAdd || node.op == Op::kSub || node.op == Op::kMul || node.op == Op::kDiv;
  if (steps_left == 0 || (!is_affine && node.op != Op::kConvert)) return std::nullopt;
  const int side = Info(node.op).commutative && node.operands[0]->constant() != nullptr ? 1 : 0;
  Value* operand = node.operands[side];
  if (operand->users.size() > 1 || operand->shape() != value->shape()) return std::nullopt;
  std::optional<Affine> affine = AffineBehind(operand, steps_left - 1);
  if (!affine) return std::nullopt;
  affine->steps.push_back(value);
  if (!is_affine) return affine;
  const auto numbers = AlongChannels(node.operands[1 - side], value->type, 1);
  if (!numbers) return std::nullopt;
  affine->Then(node.op, *numbers);
  return affine;
}

// Weights of fp16 have so little range that scaling must not shrink them much, or overflow them.
bool KeepsRange(const Tensor& weights, const std::vector<double>& scale) {
  const bool is_f16 = weights.dtype() == DType::kF16;
  const auto fits = [&](double factor) {
    return std::abs(factor) >= (is_f16 ? 0x1p-4 : 0x1p-20) && std::abs(factor) <= 0x1p20;
  };
  if (!std::ranges::all_of(scale, fits)) return false;
  const auto magnitude = [](double value) { return std::abs(value); };
  const double largest = magnitude(std::ranges::max(scale, {}, magnitude));
  const double bound = (is_f16 ? 0x1p15 : 0x1p126) / largest;
  return std::ranges::all_of(weights.ToVector<double>(),
                             [&](double weight) { return std::abs(weight) < bound; });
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

// ((conv(x, w) + a) * s + b) ... = conv(x, w * s) + (a * s + b). This is BatchNorm, and any bias.
Replacement AffineIntoConv(Rewriter& r) {
  constexpr int kMostSteps = 16;
  const Type& type = r.root()->type;
  const auto continues = [&](Node* user) {
    return IsElementwise(user->op) && AffineBehind(user->result(), kMostSteps);
  };
  if (!IsFloat(type.dtype) || type.rank() < 3) return {};
  const std::optional<Affine> affine = AffineBehind(r.root(), kMostSteps);
  if (!affine || std::ranges::any_of(r.root()->users, continues)) return {};
  const Node& conv = *affine->sums->producer;
  const bool scales = std::ranges::any_of(affine->scale, [](double factor) { return factor != 1; });
  const bool shifts = std::ranges::any_of(affine->shift, [](double term) { return term != 0; });
  const Tensor* weights = conv.operands[1]->constant();
  const bool folds = scales && weights != nullptr && weights->elements() > 0 &&
                     KeepsRange(*weights, affine->scale);
  if (affine->operations <= (scales && !folds ? 1 : 0) + (shifts ? 1 : 0)) return {};

  Ints per_channel(type.rank() - 1, 1);
  per_channel[0] = std::ssize(affine->scale);
  const DType wide = Widened(affine->sums->dtype());
  const auto is_representable = [&](double number) {
    return number == 0 || std::isnormal(RoundTo(wide, number));
  };
  if (!std::ranges::all_of(affine->scale, is_representable) ||
      !std::ranges::all_of(affine->shift, is_representable))
    return r.Decline("the merged scale or bias would not be a normal number");
  for (const Value* step : affine->steps) r.Absorb(step);
  Expr result = r.Emit(
      conv.op,
      {conv.operands[0], folds ? ScaledWeights(r, conv, affine->scale) : r.Wrap(conv.operands[1])},
      conv.attributes, affine->sums->type);
  result = Convert(result, wide);
  if (scales && !folds) result = result * r.Constant(Tensor::Of(wide, per_channel, affine->scale));
  if (shifts) result = result + r.Constant(Tensor::Of(wide, per_channel, affine->shift));
  return Convert(result, type.dtype);
}

}  // namespace

std::vector<Rule> ConvRules() {
  return {
      {"pad-into-conv", {Op::kConv}, PadIntoConv},
      {"affine-into-conv",
       {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kConvert},
       AffineIntoConv,
       Numerics::kReorders},
  };
}

}  // namespace opf
