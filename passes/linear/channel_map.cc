#include "passes/linear/channel_map.h"

#include <cmath>

#include "frontend/import/onnx_op.h"
#include "frontend/import/spell.h"

namespace opf {
namespace {

std::optional<AffineNode> AsBatchNorm(Builder& builder, const Node& node) {
  constexpr double kMostDeviations = 2;
  const OnnxOp op(*node.spelling()->proto, 0, builder, {});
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
  AffineNode affine{node.operands[0], {numbers(1), numbers(2), numbers(3)}, true};
  const std::vector<double> variances = numbers(4);
  for (size_t i = 0; i < variances.size(); ++i) {
    const double deviation = std::sqrt(variances[i] + op.Float("epsilon", 1e-5F));
    const double mean = affine.map.offset[i];
    affine.map.scale[i] /= deviation;
    affine.map.shift[i] -= mean * affine.map.scale[i];
    affine.map.offset[i] = std::abs(mean);
    affine.is_centered &= std::abs(mean) <= kMostDeviations * deviation;
  }
  return affine;
}

// The importer keeps one as a composite where its sizes follow from no input's.
std::optional<Op> ArithmeticOf(const Node& node) {
  for (const Op op : {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv}) {
    if (node.op == op || IsOnnx(node, Info(op).name)) return op;
  }
  return std::nullopt;
}

}  // namespace

ChannelMap ChannelMap::Scale(std::vector<double> scale) {
  const std::vector zeros(scale.size(), 0.0);
  return {std::move(scale), zeros, zeros};
}

ChannelMap ChannelMap::Shift(std::vector<double> shift) {
  ChannelMap map = Identity(std::ssize(shift));
  map.shift = std::move(shift);
  return map;
}

ChannelMap ChannelMap::Then(const ChannelMap& next) const {
  ChannelMap both = *this;
  for (size_t i = 0; i < scale.size(); ++i) {
    both.scale[i] = scale[i] * next.scale[i];
    both.shift[i] = shift[i] * next.scale[i] + next.shift[i];
    if (scale[i] == 0) continue;
    both.offset[i] =
        std::max(offset[i], std::max(std::abs(shift[i]), next.offset[i]) / std::abs(scale[i]));
  }
  return both;
}

std::optional<std::vector<double>> AlongChannels(const Value* constant, const Type& result,
                                                 int axis) {
  const Tensor* tensor = constant->constant();
  if (tensor == nullptr || !result.shape[axis].is_constant() ||
      constant->type.rank() > result.rank())
    return std::nullopt;
  const int64_t channels = result.shape[axis].constant();
  if (tensor->elements() == 1) return std::vector(channels, tensor->At<double>(0));
  axis += constant->type.rank() - result.rank();
  if (axis < 0 || tensor->elements() != channels || tensor->sizes()[axis] != channels)
    return std::nullopt;
  return tensor->ToVector<double>();
}

Value* AffineOperand(const Node& node) {
  if (IsOnnx(node, "BatchNormalization")) return node.operands[0];
  const std::optional<Op> op = ArithmeticOf(node);
  if (!op) return nullptr;
  const size_t side = Info(*op).commutative && node.operands[0]->constant() != nullptr ? 1 : 0;
  Value* x = node.operands[side];
  return node.operands[1 - side]->constant() != nullptr && x->type == node.result()->type ? x
                                                                                          : nullptr;
}

std::optional<AffineNode> AsAffine(Builder& builder, const Node& node, int axis) {
  Value* x = AffineOperand(node);
  if (x == nullptr) return std::nullopt;
  const std::optional<Op> op = ArithmeticOf(node);
  if (!op) return axis == 1 ? AsBatchNorm(builder, node) : std::nullopt;
  auto numbers = AlongChannels(node.operands[node.operands[0] == x ? 1 : 0], x->type, axis);
  if (!numbers) return std::nullopt;
  for (double& number : *numbers) {
    if (op == Op::kSub) number = -number;
    if (op == Op::kDiv) number = 1 / number;
  }
  if (op == Op::kMul || op == Op::kDiv) return AffineNode{x, ChannelMap::Scale(*numbers), true};
  return AffineNode{x, ChannelMap::Shift(*numbers), false};
}

}  // namespace opf
