// sum(f(a @ b)) = f(a @ sum(b)), where f is affine. The same holds for rows, for windows and for
// convolutions. A layer here is a matmul or a convolution.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "ir/graph/convolution.h"
#include "passes/linear/constant_checks.h"
#include "passes/linear/pooled_layer.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

// A node between the layer and the sum, with the pooling of its result.
struct LinearStep {
  const Node* node;
  Pooling pooling;
  size_t side = 0;  // The operand that leads to the layer.
};
using LinearPath = std::vector<LinearStep>;

bool IsColumnFactor(const Value* factor, const Pooling& pooling) {
  return factor->constant() != nullptr && factor->type.rank() > 0 &&
         factor->shape().back() == pooling.back().length &&
         factor->type.elements() == pooling.back().length;
}

// Sums of operands that are narrower than the result would round more than the layer did.
bool IsPlainLayer(const Node& node) {
  return (node.op == Op::kMatMul || (IsConv(node.op) && node.operands.size() == 2)) &&
         node.operands[0]->dtype() == node.result()->dtype();
}

// The first operands, in each of which the node is affine.
size_t CountLinearOperands(const Node& node) {
  switch (node.op) {
    case Op::kAdd:
    case Op::kSub:
    case Op::kMul: return 2;
    case Op::kDiv:
    case Op::kNeg:
    case Op::kConvert: return 1;
    case Op::kCast: {
      const DType from = node.operands[0]->dtype();
      return IsHalf(from) && node.result()->dtype() == Widened(from) ? 1 : 0;
    }
    default: return 0;
  }
}

// The most that multiplying or dividing by `factor` enlarges a number. Infinite if it is not known.
double GainOf(Op op, const Value* factor) {
  const Tensor* tensor = ConstantBehindViews(factor);
  if (tensor == nullptr) return HUGE_VAL;
  if (op == Op::kMul) return LargestMagnitude(*tensor);
  double gain = 0;
  for (const double number : tensor->ToVector<double>())
    gain = std::max(gain, 1 / std::abs(number));
  return gain;
}

// Appends the steps from `value` back to a layer, if nothing else reads what lies between.
bool FindPath(const Value* value, const Pooling& pooling, bool has_factors, LinearPath& path) {
  constexpr size_t kMostSteps = 24;
  const Node& node = *value->producer;
  if (value->users.size() != 1 || path.size() == kMostSteps) return false;
  path.push_back({&node, pooling});
  if (IsPlainLayer(node) && (node.op == Op::kMatMul || !has_factors)) return true;
  if ((node.op == Op::kReshape || node.op == Op::kTranspose) && !has_factors) {
    const std::optional<Pooling> before = pooling.Before(node);
    if (before && FindPath(node.operands[0], *before, false, path)) return true;
  }
  const bool scales = node.op == Op::kMul || node.op == Op::kDiv;
  for (size_t side = 0; side < CountLinearOperands(node); ++side) {
    const bool varies = scales && !pooling.IsUniform(node.operands[1 - side]);
    // An infinite factor makes NaN of terms with both signs, so it must be known.
    if (node.operands[side]->shape() != value->shape() ||
        (scales && std::isinf(GainOf(node.op, node.operands[1 - side]))) ||
        (varies && !IsColumnFactor(node.operands[1 - side], pooling)))
      continue;
    path.back().side = side;
    if (FindPath(node.operands[side], pooling, has_factors || varies, path)) return true;
  }
  path.pop_back();
  return false;
}

class SumMover {
 public:
  SumMover(Rewriter& r, const LinearPath& path, const PooledLayer& layer)
      : r_(r), path_(path), layer_(layer), divisor_(path[0].pooling.divisor()) {}

  Expr Sums() { return Build(0, std::nullopt) * divisor_; }

 private:
  Expr Wide(Value* value) { return Convert(r_.Wrap(value), Widened(value->dtype())); }

  Expr Term(Value* value, const Pooling& pooling, std::optional<Expr> factors) {
    return Pooled(factors ? Wide(value) * *factors : r_.Wrap(value), pooling, divisor_);
  }

  Expr LayerSums(const LinearStep& step, std::optional<Expr> factors) {
    Expr sums = layer_.build(r_, factors);
    if (layer_.divisor != divisor_) sums = sums * (layer_.divisor / divisor_);
    const std::vector<Value*>& operands = step.node->operands;
    return operands.size() == 3 ? sums + Term(operands[2], step.pooling, factors) : sums;
  }

  Expr Build(size_t index, std::optional<Expr> factors) {
    const auto& [node, pooling, side] = path_[index];
    if (index + 1 == path_.size()) return LayerSums(path_[index], factors);
    Value* other = node->operands.size() == 2 ? node->operands[1 - side] : nullptr;
    const bool scales = node->op == Op::kMul || node->op == Op::kDiv;
    if (scales && !pooling.IsUniform(other)) {
      const Expr own = Wide(other);
      return Build(index + 1, Apply(node->op, factors.value_or(own.Literal(1)), own));
    }
    const Expr sums = Build(index + 1, factors);
    switch (node->op) {
      case Op::kReshape: return Reshape(sums, pooling.counts());
      case Op::kTranspose: return Transpose(sums, node->transpose().order);
      case Op::kCast:
      case Op::kConvert: return Convert(sums, Widened(node->result()->dtype()));
      case Op::kNeg: return -sums;
      default: break;
    }
    const Expr operand = scales ? Wide(other) : Term(other, pooling, factors);
    return side == 0 ? Apply(node->op, sums, operand) : Apply(node->op, operand, sums);
  }

  Rewriter& r_;
  const LinearPath& path_;
  const PooledLayer& layer_;
  double divisor_;
};

// Sets `x` to what is pooled.
std::optional<Pooling> PoolingOf(const Node& sum, Value*& x) {
  x = sum.operands[0];
  const Node& window = *x->producer;
  const bool has_windows = window.op == Op::kWindow && x->users.size() == 1;
  if (has_windows) x = window.operands[0];
  Pooling pooling = Pooling::None(x->shape());
  Ints axes = sum.reduce().axes;
  for (int64_t i = 0; has_windows && i < std::ssize(window.window().axes); ++i) {
    const int64_t axis = window.window().axes[i];
    const int64_t size = window.result()->shape()[x->type.rank() + i].constant();
    if ((std::erase(axes, x->type.rank() + i) == 0 && size > 1) ||
        window.window().dilations[i] != 1 || !pooling[axis].is_none())
      return std::nullopt;
    pooling[axis] = {x->shape()[axis], window.result()->shape()[axis], size,
                     window.window().steps[i]};
  }
  for (const int64_t axis : axes) {
    if (!pooling[axis].is_none() || !x->shape()[axis].is_constant()) return std::nullopt;
    pooling[axis] = AxisPool::Whole(x->shape()[axis].constant());
  }
  if (pooling.is_none() || Product(x->shape()) == 0) return std::nullopt;
  return pooling;
}

// Empty if the smaller layer pays. A file's reader may have no launches to count.
std::string WhyNotSmaller(const PooledLayer& pooled, DType dtype, const PassOptions& options) {
  constexpr double kMostShare = 0.75;
  constexpr double kPassUs = 1.5;
  if (pooled.flops_after > kMostShare * pooled.flops_before) {
    return absl::StrFormat("the layer would still take %.0f%% of its operations",
                           100 * pooled.flops_after / pooled.flops_before);
  }
  if (options.portable) return "";
  const double saved_us = (pooled.flops_before - pooled.flops_after) /
                          options.device.matmul_flops_per_us(options.Narrowed(dtype),
                                                             options.precision == Precision::kTf32);
  if (saved_us >= kPassUs * pooled.passes) return "";
  return absl::StrFormat("summing the input first would save %.1f us, and take %.1f us", saved_us,
                         kPassUs * pooled.passes);
}

// Each term met its bias before the sum did, and a large one may have cancelled most of it.
bool AddsLargeBias(const LinearPath& path) {
  double gain = 1;
  for (const LinearStep& step : path) {
    const std::vector<Value*>& operands = step.node->operands;
    const Op op = step.node->op;
    const Value* bias = operands.size() == 3 ? operands[2] : nullptr;
    if (op == Op::kMul || op == Op::kDiv) gain *= GainOf(op, operands[1 - step.side]);
    if (op == Op::kAdd || op == Op::kSub) bias = operands[1 - step.side];
    const Tensor* numbers = bias == nullptr ? nullptr : ConstantBehindViews(bias);
    if (numbers != nullptr && IsLargeBias(LargestMagnitude(*numbers), gain)) return true;
  }
  return false;
}

// Empty if moving the sum changes it by rounding only.
std::string_view WhyNotTheSame(const LinearPath& path, const PooledLayer& pooled) {
  if (AddsLargeBias(path)) return kBiasWouldCancel;
  const Value* merged = pooled.merged;
  if (merged != nullptr && !IsWeight(merged))
    return "the signs of the summed operand are not known, so an infinity might become NaN";
  if (merged != nullptr && !KeepsPrecision(merged, pooled.divisor, Widened(merged->dtype())))
    return "the mean of the weights would be subnormal";
  const Tensor* weights =
      pooled.unmerged == nullptr ? nullptr : ConstantBehindViews(pooled.unmerged);
  if (weights != nullptr && std::isinf(LargestMagnitude(*weights)))
    return "a weight is not finite, so terms of both signs make NaN";
  return {};
}

Replacement SumThroughLayer(Rewriter& r) {
  Value* x = nullptr;
  LinearPath path;
  if (!IsFloat(r.root().dtype())) return {};
  const std::optional<Pooling> pooling = PoolingOf(r.node(), x);
  if (!pooling || !FindPath(x, *pooling, false, path)) return {};
  const Node& layer = *path.back().node;
  const std::optional<PooledLayer> pooled =
      (layer.op == Op::kMatMul ? PoolMatMul : PoolConv)(layer, path.back().pooling);
  if (!pooled) return {};
  for (const LinearStep& step : path) r.Absorb(step.node->result());
  if (std::string why = WhyNotSmaller(*pooled, layer.result()->dtype(), r.options()); !why.empty())
    return r.Decline(std::move(why));
  if (const std::string_view why = WhyNotTheSame(path, *pooled); !why.empty())
    return r.Decline(std::string(why));
  return Reshape(Convert(SumMover(r, path, *pooled).Sums(), r.root().dtype()), r.root().shape());
}

}  // namespace

Rule SumThroughLayerRule() {
  return {"sum-through-product", {Op::kReduceSum}, SumThroughLayer, Numerics::kReorders};
}

}  // namespace opf
