// Attention and rotary embedding that an exporter spelled out become one operator each.
#include <algorithm>
#include <cmath>

#include "codegen/attention/masks.h"
#include "frontend/export/padding_mask.h"
#include "frontend/import/spell.h"
#include "ir/graph/walk.h"
#include "passes/file/file_rules.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

using namespace pattern;

const Ints kHeadsFirst = {0, 2, 1, 3};

Expr Broadcasted(Rewriter& r, Expr x, const Shape& shape) {
  return Spell(r, r.options().opset, "Expand", {x, r.Dims(shape, {std::ssize(shape)})});
}

// [batch, heads, sequence, size], as a transpose of `base`.
struct HeadsView {
  Value* base;
  Ints order;

  HeadsView(Value* value, Ints axes) : base(value), order(std::move(axes)) {
    for (; base->producer->op == Op::kTranspose; base = base->producer->operands[0]) {
      for (int64_t& axis : order) axis = base->producer->transpose().order[axis];
    }
  }

  const Dim& dim(int axis) const { return base->shape()[order[axis]]; }

  // The heads before each was repeated, if they were.
  std::optional<HeadsView> Unrepeated() const {
    const Node& reshape = *base->producer;
    if (reshape.op != Op::kReshape || !std::ranges::is_sorted(order)) return std::nullopt;
    const Node& expand = *reshape.operands[0]->producer;
    if (!IsOnnx(expand, "Expand") || expand.operands[0]->producer->op != Op::kReshape)
      return std::nullopt;
    Value* source = expand.operands[0]->producer->operands[0];
    const Shape& to = expand.result()->shape();
    if (to.size() != 5 || base->shape() != Shape{to[0], to[1] * to[2], to[3], to[4]} ||
        expand.operands[0]->shape() != Shape{to[0], to[1], 1, to[3], to[4]} ||
        source->shape() != Shape{to[0], to[1], to[3], to[4]})
      return std::nullopt;
    return HeadsView(source, order);
  }

  Expr Build(Builder& builder, bool merged) const {
    return merged ? Reshape(builder.Wrap(base), {dim(0), dim(2), dim(1) * dim(3)})
                  : Transpose(builder.Wrap(base), order);
  }
};

// Attention that the operator can say: scaled scores, and one mask at most.
struct SpelledAttention {
  std::vector<const Node*> parts;
  Value* query = nullptr;
  Value* keys = nullptr;  // Transposed.
  std::optional<Mask> mask;
  bool zeroes_nan = false;
  double scale = 1;

  // Moves the factors that nothing else reads into `scale`.
  Value* TakeFactors(Value* value) {
    while (value->users.size() == 1) {
      Value* x = Unscaled(value, scale);
      if (x == nullptr) break;
      parts.push_back(std::exchange(value, x)->producer);
    }
    return value;
  }
};

std::optional<SpelledAttention> AsOperator(const Node& matmul) {
  const std::optional<AttentionMatch> match = MatchAttention(matmul);
  if (!match || !match->obstacle.empty() || match->zeroes == Zeroes::kBlindRows)
    return std::nullopt;
  const Type& weights = matmul.operands[0]->type;
  const auto keeps_type = [&](const Node* node) {
    const Type& type = node->result()->type;
    return type.shape == weights.shape && (type.dtype == weights.dtype || node->op == Op::kIsNaN);
  };
  const MaskedScores masked = PeelMasks(*match);
  if (!masked.scale || masked.masks.size() > 1 || !std::ranges::all_of(match->members, keeps_type))
    return std::nullopt;
  SpelledAttention spelled{.parts = {match->members.begin(), match->members.end()},
                           .zeroes_nan = match->zeroes == Zeroes::kNaNRows,
                           .scale = *masked.scale};
  std::ranges::sort(spelled.parts, {}, &Node::id);
  if (!masked.masks.empty()) spelled.mask = masked.masks[0];
  spelled.query = spelled.TakeFactors(match->scores->operands[0]);
  spelled.keys = spelled.TakeFactors(match->scores->operands[1]);
  if (spelled.query->type.rank() != 4 || spelled.keys->type.rank() != 4) return std::nullopt;
  return spelled;
}

// Empty if the operator gives what the nodes give.
std::string WhyNotRaised(const SpelledAttention& spelled, int opset) {
  if (spelled.mask && spelled.mask->condition != nullptr)
    return "Attention adds its mask, so a hidden score that is infinite or NaN would spoil its row";
  if (spelled.scale > 1 && spelled.query->dtype() == DType::kF16)
    return "Attention scales its queries and keys first, which could overflow fp16";
  const Dim& keys = spelled.keys->shape()[3];
  if (!(keys - 1).IsNonNegative() && !(keys - spelled.query->shape()[2]).IsNonNegative())
    return "there may be queries but no keys, which ONNX Runtime's Attention refuses";
  return opset < kAttentionOpset ? NeedsOpset("Attention", kAttentionOpset) : "";
}

// Whether only an overflow could make it infinite.
bool IsFiniteMask(const Value* mask) {
  constexpr int kMostSteps = 8;
  const auto is_finite = [](double number) { return std::isfinite(number); };
  return WalkProducers(
             mask, kMostSteps,
             [&](const Node& node) {
               if (!IsFloat(node.result()->dtype())) return Visit::kStop;
               if (node.op == Op::kConstant) {
                 const std::vector<double> values = node.result()->constant()->ToVector<double>();
                 return std::ranges::all_of(values, is_finite) ? Visit::kStop : Visit::kFound;
               }
               const bool keeps = IsView(node.op) || IsOnnx(node, "Expand") ||
                                  IsOnnx(node, "Slice") ||
                                  (IsElementwise(node.op) && Info(node.op).cost == 1);
               return keeps ? Visit::kFollow : Visit::kFound;
             })
      .found_none();
}

bool MayHideWholeRow(const Value* mask) {
  if (mask->constant() == nullptr || mask->type.elements() == 0) return !IsFiniteMask(mask);
  const std::vector<double> values = mask->constant()->ToVector<double>();
  const int64_t keys = mask->shape().back().constant();
  for (auto row = values.begin(); row != values.end(); row += keys) {
    if (std::count(row, row + keys, -HUGE_VAL) == keys) return true;
  }
  return false;
}

Expr OfRankFour(Rewriter& r, Expr mask) {
  Shape shape = mask.shape();
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return mask->constant() != nullptr ? r.Constant(mask->constant()->Reshaped(ToInts(shape)))
                                     : Reshape(mask, shape);
}

// A row that sees no key is NaN in the graph. The operator may give zeros.
Expr HiddenRowsAsNaN(Rewriter& r, Expr y, Expr mask) {
  const Expr largest = Spell(r, r.options().opset, "ReduceMax", {mask, r.Dims({3}, {1})});
  const Expr is_hidden = Apply(Op::kEqual, largest, -HUGE_VAL);
  return Where(y.rank() == 3 ? Reshape(is_hidden, {mask.dim(0), mask.dim(2), 1}) : is_hidden,
               y.Literal(std::nan("")), y);
}

// The graph's IsNaN guard, moved behind the operator. Weights of zero give 0 * values, so a NaN
// that came from the values stays. A head has `size` features.
Expr NaNRowsAsZeros(Rewriter& r, Expr y, Expr values, const Dim& size) {
  const int opset = r.options().opset;
  Expr zeros = Spell(r, opset, "ReduceSum", {values - values, r.Dims({values.rank() - 2}, {1})});
  if (const int64_t axis = y.rank() == 3 ? 2 : 1; values.dim(axis) != y.dim(axis)) {
    const int64_t repeats = y.dim(axis).constant() / values.dim(axis).constant();
    const int64_t run = y.rank() == 3 ? size.constant() : 1;
    Ints sources = Range(0, y.dim(axis).constant());
    for (int64_t& index : sources) index = index / run / repeats * run + index % run;
    zeros =
        Spell(r, opset, "Gather", {zeros, r.Constant(Tensor::Vector(sources))}, {{"axis", axis}});
  }
  return Where(Apply(Op::kIsNaN, y), zeros, y);
}

Replacement RaiseAttention(Rewriter& r) {
  const Shape& shape = r.root().shape();
  if (r.operand(0).rank() != 4 || r.operand(1).rank() != 4) return {};
  const std::optional<SpelledAttention> found = AsOperator(r.node());
  if (!found) return {};
  const SpelledAttention& spelled = *found;
  const HeadsView query(spelled.query, {0, 1, 2, 3});
  HeadsView keys(spelled.keys, {0, 1, 3, 2});
  HeadsView values(r.operand(1), {0, 1, 2, 3});
  const auto has_all_heads = [&](const HeadsView& view) {
    return view.dim(0) == shape[0] && view.dim(1) == shape[1];
  };
  if (!std::ranges::all_of(std::array{query, keys, values}, has_all_heads) ||
      !std::isnormal(static_cast<float>(spelled.scale)) || spelled.scale < 0 || query.dim(3) == 0)
    return {};
  for (const Node* part : spelled.parts) r.Absorb(part->result());
  if (std::string why = WhyNotRaised(spelled, r.options().opset); !why.empty())
    return r.Decline(std::move(why));

  const auto few_keys = keys.Unrepeated();
  const auto few_values = values.Unrepeated();
  const bool has_fixed_heads = shape[1].is_constant() && shape[3].is_constant();
  if (few_keys && few_values && few_keys->dim(1) == few_values->dim(1) &&
      (has_fixed_heads || !spelled.zeroes_nan))
    std::tie(keys, values) = std::pair(*few_keys, *few_values);
  const std::optional<Expr> mask =
      spelled.mask ? std::optional(OfRankFour(r, r.Wrap(spelled.mask->term))) : std::nullopt;
  const bool merged = query.order == kHeadsFirst && keys.order == kHeadsFirst &&
                      values.order == kHeadsFirst && shape[1].is_constant() &&
                      keys.dim(1).is_constant() && (!mask || mask->dim(1) == 1);
  OnnxAttributes attributes = {{"scale", spelled.scale}};
  if (merged) {
    attributes["q_num_heads"] = shape[1].constant();
    attributes["kv_num_heads"] = keys.dim(1).constant();
  }
  std::vector<Value*> inputs = {query.Build(r, merged), keys.Build(r, merged),
                                values.Build(r, merged)};
  // ONNX Runtime broadcasts a mask over samples and heads only.
  if (mask)
    inputs.push_back(Broadcasted(r, *mask, {mask->dim(0), mask->dim(1), shape[2], keys.dim(2)}));
  Expr y = Spell(r, r.options().opset, "Attention", inputs, attributes);
  if (spelled.zeroes_nan) {
    y = NaNRowsAsZeros(r, y, r.Wrap(inputs[2]), shape[3]);
  } else if (mask && MayHideWholeRow(*mask)) {
    y = HiddenRowsAsNaN(r, y, *mask);
  }
  return merged ? Transpose(Reshape(y, {shape[0], shape[2], shape[1], shape[3]}), kHeadsFirst) : y;
}

// The first half of the last axis, if the second is known to be the same. Without `r` it only
// checks.
Value* RepeatedHalf(Rewriter* r, Value* table) {
  const Node& node = *table->producer;
  if (table->type.rank() == 0) return nullptr;
  Shape shape = table->shape();
  shape.back() = FloorDiv(shape.back(), 2);
  if (const Tensor* tensor = table->constant()) {
    const std::vector<double> all = tensor->ToVector<double>();
    const int64_t half = shape.back().constant();
    std::vector<double> kept;
    for (auto row = all.begin(); row != all.end(); row += 2 * half) {
      if (!std::equal(row, row + half, row + half)) return nullptr;
      kept.insert(kept.end(), row, row + half);
    }
    return r == nullptr ? table : r->Constant(Tensor::Of(tensor->dtype(), ToInts(shape), kept));
  }
  if (IsOnnx(node, "Concat")) {
    const bool repeats = node.operands.size() == 2 && node.operands[0] == node.operands[1];
    return repeats && node.operands[0]->shape() == shape ? node.operands[0] : nullptr;
  }
  const bool is_pointwise = IsElementwise(node.op) && Info(node.op).arity == 1;
  if ((!is_pointwise && node.op != Op::kReshape) || node.operands[0]->type.rank() == 0 ||
      node.operands[0]->shape().back() != table->shape().back())
    return nullptr;
  Value* half = RepeatedHalf(r, node.operands[0]);
  if (half == nullptr || r == nullptr) return half;
  return r->Emit(node.op, {half}, {}, {table->dtype(), shape});
}

// The x of concat(-x[half:], x[:half]).
Value* RotatedOperand(const Value* value) {
  const Node& concat = *value->producer;
  Value* negated = nullptr;
  if (!IsOnnx(concat, "Concat") || concat.operands.size() != 2 ||
      !Is(Op::kNeg, Any(negated))(concat.operands[0]))
    return nullptr;
  const std::optional<AxisPart> upper = AsAxisPart(negated);
  const std::optional<AxisPart> lower = AsAxisPart(concat.operands[1]);
  const bool rotates = upper && lower && upper->whole == lower->whole && upper->axis == 3 &&
                       lower->axis == 3 && lower->first == 0 && upper->first == lower->count &&
                       upper->count == lower->count && upper->whole->type == value->type;
  return rotates && upper->count > 0 ? upper->whole : nullptr;
}

Replacement RaiseRotary(Rewriter& r) {
  Value* x = nullptr;
  Value* cos = nullptr;
  Value* sin = nullptr;
  const auto rotated = [&](Value* value) { return (x = RotatedOperand(value)) != nullptr; };
  const auto is_x = [&](const Value* value) { return value == x; };
  if (r.root().rank() != 4 || r.root().dtype() == DType::kF64 ||
      !Is(Op::kAdd, Is(Op::kMul, rotated, Any(sin)), Is(Op::kMul, is_x, Any(cos)))(r.root()) ||
      x->type != r.root()->type)
    return {};
  const Shape& shape = x->shape();
  const auto is_table = [&](Value* table) {
    return table->type.rank() >= 2 && table->shape().back() == shape[3] &&
           (table->type.rank() == 2 || table->shape().end()[-3] == 1) &&
           RepeatedHalf(nullptr, table) != nullptr;
  };
  if (!is_table(cos) || !is_table(sin)) return {};
  r.Absorb(r.operand(0));
  r.Absorb(r.operand(1));
  if (r.options().opset < kAttentionOpset)
    return r.Decline(NeedsOpset("RotaryEmbedding", kAttentionOpset));
  const auto cache = [&](Value* table) {
    const Expr half = r.Wrap(RepeatedHalf(&r, table));
    const Expr rows =
        Reshape(half, {half.rank() == 4 ? half.dim(0) : 1, half.dim(-2), half.dim(-1)});
    return Broadcasted(r, rows, {shape[0], shape[2], half.dim(-1)});
  };
  // On heads that are still merged, so that attention can take them as they are.
  const HeadsView heads(x, {0, 1, 2, 3});
  const bool merged = heads.order == kHeadsFirst && shape[1].is_constant();
  OnnxAttributes attributes;
  if (merged) attributes["num_heads"] = shape[1].constant();
  const Expr y = Spell(r, r.options().opset, "RotaryEmbedding",
                       {merged ? heads.Build(r, true) : x, cache(cos), cache(sin)}, attributes);
  return merged ? Transpose(Reshape(y, heads.base->shape()), kHeadsFirst) : y;
}

}  // namespace

std::vector<Rule> RaiseAttentionRules() {
  return {{"raise-attention", {Op::kMatMul}, RaiseAttention, Numerics::kReorders},
          {"raise-rotary", {Op::kAdd}, RaiseRotary, Numerics::kReorders}};
}

}  // namespace opf
