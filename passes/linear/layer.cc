#include "passes/linear/layer.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "frontend/import/spell.h"
#include "ir/graph/convolution.h"
#include "passes/linear/constant_checks.h"
#include "passes/rewrite/pattern.h"
#include "support/parallel.h"

namespace opf {
namespace {

constexpr int kAnyRecentOpset = 20;

// NaN counts as infinite.
void KeepLargest(double& largest, double number) {
  if (!(std::abs(number) <= largest)) largest = std::isnan(number) ? HUGE_VAL : std::abs(number);
}

// The largest of some numbers must stay finite, and their typical one normal.
bool FitsType(double largest, DType dtype) {
  constexpr double kLargestOverTypical = 4;
  return std::isfinite(RoundTo(dtype, largest)) &&
         (largest == 0 || largest >= kLargestOverTypical * SmallestNormal(dtype));
}

// Such as the weights of an identity, a difference or a Sobel filter.
bool HasFewBits(double number) {
  constexpr int kFewBits = 4;
  int exponent = 0;
  const double digits = std::ldexp(std::frexp(number, &exponent), kFewBits);
  return digits == std::trunc(digits);
}

const Node* ConvPrimitive(const Node& node) {
  if (IsConv(node.op)) return node.operands.size() == 2 ? &node : nullptr;
  if (!IsOnnx(node, "Conv") && !IsOnnx(node, "ConvTranspose")) return nullptr;
  const std::list<Node>& body = node.body()->nodes();
  const auto conv = std::ranges::find_if(body, IsConv, &Node::op);
  return conv == body.end() ? nullptr : &*conv;
}

}  // namespace

std::optional<Layer> Layer::Of(Value* result) {
  using namespace pattern;
  Layer layer;
  layer.result_ = result;
  Value* sums = result;
  Value* bias = nullptr;
  if (!Is(Op::kAdd, From(Op::kMatMul, sums), Const(bias))(result))
    std::tie(sums, bias) = std::pair(result, nullptr);
  const Node& node = *(layer.node_ = sums->producer);
  layer.conv_ = ConvPrimitive(node);
  const bool is_conv = layer.conv_ != nullptr;
  if ((!is_conv && node.op != Op::kMatMul) || !IsFloat(result->dtype()) ||
      node.operands[1]->dtype() != result->dtype() || node.operands[1]->constant() == nullptr ||
      node.operands[1]->type.elements() == 0 ||
      (bias != nullptr &&
       (node.operands.size() == 3 || sums->users.size() > 1 || sums->type != result->type)))
    return std::nullopt;
  const Ints sizes = node.operands[1]->type.sizes();
  if (is_conv) {
    layer.inputs_first_ = layer.conv_->op == Op::kConvTranspose;
    layer.groups_ =
        (layer.inputs_first_ ? result : layer.input())->shape()[1].constant() / sizes[1];
    layer.taps_ = Product(std::span(sizes).subspan(2));
  } else {
    if (sizes.size() != 2 || node.matmul().transpose_a) return std::nullopt;
    layer.inputs_first_ = !node.matmul().transpose_b;
    layer.alpha_ = node.matmul().alpha;
  }
  layer.inputs_ = layer.inputs_first_ ? sizes[0] : sizes[1] * layer.groups_;
  layer.outputs_ = layer.inputs_first_ ? sizes[1] * layer.groups_ : sizes[0];
  if (node.operands.size() == 3) bias = node.operands[2];
  if (bias == nullptr) return layer;
  layer.bias_ = bias->constant();
  if (layer.bias_ == nullptr ||
      (!is_conv && !AlongChannels(bias, result->type, layer.channel_axis())))
    return std::nullopt;
  return layer;
}

bool Layer::MeetsEveryTap() const {
  if (conv_ == nullptr) return true;
  const attr::Conv& attributes = conv_->conv();
  for (size_t i = 0; i < attributes.strides.size(); ++i) {
    const Dim last = (result_->shape()[i + 2] - 1) * attributes.strides[i] +
                     (conv_->operands[1]->shape()[i + 2] - 1) * attributes.dilations[i];
    if (attributes.pads[i] != 0 || !(input()->shape()[i + 2] - last - 1).IsNonNegative())
      return false;
  }
  return !inputs_first_;
}

// Other weights round each term of the sum already, so scaling them loses nothing more. But the
// terms of 16-bit numbers are exact in fp32, where a runtime adds the layer's own bias.
bool Layer::CancelsOffset(const ChannelMap& after) const {
  const std::vector<double> bias = Bias();
  const ChannelMap whole = ChannelMap::Shift(bias).Then(after);
  for (int64_t output = 0; output < outputs_; ++output) {
    if ((IsHalf(result_->dtype()) && IsLargeBias(bias[output], 1)) ||
        CancelsExactly(output, whole.offset[output], whole.scale[output]))
      return true;
  }
  return false;
}

bool Layer::CancelsExactly(int64_t output, double offset, double gain) const {
  const Tensor& weights = *node_->operands[1]->constant();
  const int64_t depth = weights.elements() / outputs_;
  double sum = 0;
  double largest = 0;
  for (int64_t i = 0; i < depth; ++i) {
    const double weight = weights.At<double>(StoredIndex(output * depth + i, outputs_)) * alpha_;
    if (!HasFewBits(weight)) return false;
    sum += weight;
    KeepLargest(largest, weight);
  }
  return largest > 0 && (sum == 0 || IsLargeBias(offset, gain) || IsLargeBias(offset, 1 / largest));
}

int64_t Layer::StoredIndex(int64_t index, int64_t outputs) const {
  if (!inputs_first_) return index;
  const int64_t group_inputs = inputs_ / groups_;
  const int64_t group_outputs = outputs / groups_;
  const int64_t output = index / taps_ / group_inputs;
  const int64_t input = output / group_outputs * group_inputs + index / taps_ % group_inputs;
  return (input * group_outputs + output % group_outputs) * taps_ + index % taps_;
}

std::vector<double> Layer::Weights() const {
  const std::vector<double> stored = node_->operands[1]->constant()->ToVector<double>();
  std::vector<double> weights(stored.size());
  for (int64_t i = 0; i < std::ssize(stored); ++i)
    weights[i] = stored[StoredIndex(i, outputs_)] * alpha_;
  return weights;
}

std::vector<double> Layer::Bias() const {
  if (bias_ != nullptr && bias_->elements() == outputs_) return bias_->ToVector<double>();
  std::vector bias(outputs_, bias_ == nullptr ? 0 : bias_->At<double>(0));
  return bias;
}

Replacement Layer::With(Rewriter& r, Value* x, const std::vector<double>& weights,
                        const std::vector<double>& bias) const {
  const int64_t outputs = std::ssize(bias);
  Ints sizes = node_->operands[1]->type.sizes();
  sizes[inputs_first_ ? 1 : 0] = inputs_first_ ? outputs / groups_ : outputs;
  std::vector<double> stored(weights.size());
  std::vector<double> largest(outputs + inputs_ / groups_);
  for (int64_t i = 0; i < std::ssize(stored); ++i) {
    stored[StoredIndex(i, outputs)] = weights[i];
    KeepLargest(largest[i / (std::ssize(stored) / outputs)], weights[i]);
    KeepLargest(largest[outputs + i / taps_ % (inputs_ / groups_)], weights[i]);
  }
  return Rebuilt(r, x, Tensor::Of(result_->dtype(), sizes, stored), largest, bias);
}

// Most of a model's weights may pass through here, so they go row by row as they are stored.
Replacement Layer::Between(Rewriter& r, Value* x, const ChannelMap& before,
                           const ChannelMap& after) const {
  std::vector<double> bias = Bias();
  for (int64_t i = 0; i < outputs_; ++i) bias[i] = bias[i] * after.scale[i] + after.shift[i];
  if (!before.scales() && !before.shifts() && !after.scales()) return Rebuilt(r, x, {}, {}, bias);
  const Tensor& old = *node_->operands[1]->constant();
  const int64_t rows = old.sizes()[0];
  const int64_t columns = old.sizes()[1];
  Tensor scaled(old.dtype(), old.sizes());
  // Their number is fixed, so that the bias does not depend on the machine.
  constexpr int64_t kParts = 8;
  std::vector shifts(kParts, std::vector(outputs_, 0.0));
  std::vector tops(kParts, std::vector(outputs_ + inputs_, 0.0));
  ParallelFor(kParts, [&](int64_t part) {
    std::vector<double> numbers(columns * taps_);
    for (int64_t row = rows * part / kParts; row < rows * (part + 1) / kParts; ++row) {
      old.Read<double>(row * std::ssize(numbers), numbers);
      MapRow(numbers, row, before, after, shifts[part], tops[part]);
      scaled.Write<double>(row * std::ssize(numbers), numbers);
    }
  });
  for (int64_t part = 0; part < kParts; ++part) {
    for (int64_t i = 0; i < outputs_; ++i) bias[i] += shifts[part][i];
    for (size_t i = 0; i < tops[0].size(); ++i) KeepLargest(tops[0][i], tops[part][i]);
  }
  return Rebuilt(r, x, scaled, tops[0], bias);
}

void Layer::MapRow(std::span<double> weights, int64_t row, const ChannelMap& before,
                   const ChannelMap& after, std::span<double> bias,
                   std::span<double> largest) const {
  const int64_t columns = std::ssize(weights) / taps_;
  const int64_t first = row / ((inputs_first_ ? inputs_ : outputs_) / groups_) * columns;
  for (int64_t column = 0; column < columns; ++column) {
    const int64_t input = inputs_first_ ? row : first + column;
    const int64_t output = inputs_first_ ? first + column : row;
    for (double& weight : weights.subspan(column * taps_, taps_)) {
      const double mapped = weight * after.scale[output] * alpha_;
      if (before.shift[input] != 0) bias[output] += mapped * before.shift[input];
      KeepLargest(largest[output], weight = mapped * before.scale[input]);
      if (before.scale[input] != 1) KeepLargest(largest[outputs_ + input], weight);
    }
  }
}

Replacement Layer::Rebuilt(Rewriter& r, Value* x, const Tensor& weights,
                           const std::vector<double>& largest,
                           const std::vector<double>& bias) const {
  const DType dtype = result_->dtype();
  const int64_t outputs = std::ssize(bias);
  double largest_bias = 0;
  for (const double number : bias) KeepLargest(largest_bias, number);
  const auto fits = [&](double number) { return FitsType(number, dtype); };
  if (!fits(largest_bias) || !std::ranges::all_of(largest, fits))
    return r.Decline(absl::StrCat("the new weights or bias would leave the range of ", dtype));
  std::vector<Value*> operands = {x, node_->operands[1]};
  if (weights.has_value()) operands[1] = r.Constant(weights);
  if (std::ranges::count(bias, 0) != outputs)
    operands.push_back(r.Constant(Tensor::Of(dtype, {outputs}, bias)));
  if (conv_ != nullptr)
    return Respell(r, r.options().portable ? r.options().opset : kAnyRecentOpset, *node_, operands);
  attr::MatMul attributes = node_->matmul();
  if (weights.has_value()) attributes.alpha = 1;
  if (operands.size() == 2 || x->type.rank() == 2) return r.Emit(Op::kMatMul, operands, attributes);
  return r.Emit(Op::kMatMul, {x, operands[1]}, attributes) + r.Wrap(operands[2]);
}

}  // namespace opf
