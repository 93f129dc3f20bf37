#include "codegen/attention/masks.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/graph/walk.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

// A key is hidden if its mask lies this far below another key's. Exporters mask with a type's
// lowest number.
double HidingGap(const MaskedScores& masked) {
  bool has_fp16 = false;
  for (const Mask& mask : masked.masks) {
    const bool is_fp16 = Unrounded(mask.term)->dtype() == DType::kF16;
    if (!is_fp16 && !pattern::Exactly(-HUGE_VAL)(mask.term)) return 1e30;
    has_fp16 |= is_fp16;
  }
  return has_fp16 ? 65000 : 1e30;
}

// The operand of `node` that it masks, or null.
Value* PeelMask(const Node& node, const AttentionMatch& match, std::vector<Mask>& masks) {
  const std::vector<Value*>& operands = node.operands;
  const auto follows = [&](const Value* value) { return match.Follows(value); };
  if (std::ranges::count_if(operands, follows) != 1) return nullptr;
  const size_t side = std::ranges::find_if(operands, follows) - operands.begin();
  if (node.op == Op::kAdd) {
    masks.insert(masks.begin(), {operands[1 - side]});
  } else if (node.op == Op::kWhere && side > 0) {
    masks.insert(masks.begin(), {operands[3 - side], operands[0], side == 1});
  } else {
    return nullptr;
  }
  return operands[side];
}

std::optional<double> ScaleOfScores(Value* value, const AttentionMatch& match) {
  double scale = 1;
  while (value != nullptr && (value = Unrounded(value))->producer != match.scores) {
    value =
        value->producer->op == Op::kReshape ? value->producer->operands[0] : Unscaled(value, scale);
  }
  return value == nullptr ? std::nullopt : std::optional(scale);
}

Expr Unexpanded(Builder& builder, Value* value) {
  while (value->producer->op == Op::kExpand) value = value->producer->operands[0];
  return builder.Wrap(value);
}

}  // namespace

MaskedScores PeelMasks(const AttentionMatch& match) {
  MaskedScores masked{.shape = match.logits->shape(), .unmasked = match.logits};
  while (masked.unmasked->shape() == masked.shape) {
    Value* inner = PeelMask(*Unrounded(masked.unmasked)->producer, match, masked.masks);
    if (inner == nullptr) break;
    masked.unmasked = inner;
  }
  masked.scale = ScaleOfScores(masked.unmasked, match);
  return masked;
}

bool HasBias(const MaskedScores& masked) {
  return std::ranges::any_of(masked.masks, [&](const Mask& mask) {
    const Value* term = mask.term;
    while (term->producer->op == Op::kExpand) term = term->producer->operands[0];
    const Shape& shape = term->shape();
    return mask.condition == nullptr && masked.shape.size() == 4 && shape.size() >= 3 &&
           shape.end()[-3] != 1 && BeforeViews(term)->type.elements() >= term->type.elements();
  });
}

Value* FilledKeys(const AttentionMatch& match) {
  const Node& choice = *Unrounded(match.logits)->producer;
  if (choice.role != Role::kHidesPadding) return nullptr;
  const Value* condition = choice.operands[0];
  const Node& comparison = *BeforeReshapes(condition)->producer;
  const bool counts_keys = comparison.op == Op::kLess &&
                           BeforeReshapes(comparison.operands[0])->producer->op == Op::kIota &&
                           condition->shape().back() == condition->type.elements() &&
                           comparison.operands[1]->type.elements() == 1;
  return counts_keys && BeforeViews(comparison.operands[1])->producer->op == Op::kInput
             ? comparison.operands[1]
             : nullptr;
}

KeyRanges ComputeKeyRanges(Builder& builder, const MaskedScores& masked) {
  // What the masks make of a score of zero.
  const Expr zero = builder.Scalar(DType::kF32, 0);
  Expr level = zero;
  Expr is_clear = builder.Scalar(DType::kBool, 1);
  for (const Mask& mask : masked.masks) {
    const Expr term = Convert(Unexpanded(builder, mask.term), DType::kF32);
    Expr keeps = mask.condition == nullptr ? Apply(Op::kEqual, term, 0)
                                           : Unexpanded(builder, mask.condition);
    if (!mask.keeps_if) keeps = Apply(Op::kNot, keeps);
    level = mask.condition == nullptr ? level + term : Where(keeps, level, term);
    is_clear = Apply(Op::kAnd, is_clear, keeps);
  }
  // Rows of a few lengths only, so that a growing cache seldom needs another kernel.
  constexpr uint64_t kShortestRow = 128;
  const int64_t count = masked.shape.back().constant();
  const auto padded = static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(count, kShortestRow)));
  const auto pad = [&](Expr x, double fill) {
    x = Expand(x, Broadcast(x.shape(), {count}));
    Shape after(x.rank(), 0);
    after.back() = padded - count;
    return Pad(x, Shape(x.rank(), 0), after, x.Literal(fill));
  };
  level = pad(level, -HUGE_VAL);
  is_clear = pad(is_clear, 0);
  Expr is_live = Apply(Op::kNot, Apply(Op::kEqual, level, -HUGE_VAL));
  if (masked.scale) {
    const Expr gap = Reduce(Op::kReduceMax, level, {-1}) - level;
    is_live =
        Apply(Op::kAnd, is_live, Apply(Op::kNot, Apply(Op::kGreater, gap, HidingGap(masked))));
  }
  const Expr key = Cast(builder.Iota({padded}), DType::kI32);
  constexpr double kNoKey = 1 << 30;
  const Expr none = key.Literal(0);
  const Expr first = Reduce(Op::kReduceMin, Where(is_live, key, key.Literal(kNoKey)), {-1});
  const Expr end = Reduce(Op::kReduceMax, Where(is_live, key + 1, none), {-1});
  const Expr clear =
      Reduce(Op::kReduceSum, Cast(Apply(Op::kAnd, is_live, is_clear), DType::kI32), {-1});
  return {first, end, Apply(Op::kGreaterOrEqual, clear, end - first)};
}

bool MasksSeeFiniteScores(const MaskedScores& masked, const AttentionMatch& match) {
  Value* value = masked.unmasked;
  for (double scale = 1;
       value != nullptr && (value = Unrounded(value))->producer != match.scores;) {
    const Op op = value->producer->op;
    value = op == Op::kReshape || op == Op::kTanh ? value->producer->operands[0]
                                                  : Unscaled(value, scale);
  }
  return value != nullptr || std::ranges::all_of(masked.masks, &Mask::condition);
}

double LargestHiddenLogit(const MaskedScores& masked) { return HidingGap(masked) * 0.49; }

}  // namespace opf
