#include "passes/rewrite/attention_match.h"

#include <algorithm>
#include <cmath>

#include "frontend/import/spell.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

using namespace pattern;

constexpr int kMostAttentionNodes = 96;

template <class Pattern>
auto InAnyType(Pattern pattern) {
  return [pattern](Value* value) { return pattern(Unrounded(value)); };
}

auto Same(Value*& bound) {
  return InAnyType([&bound](const Value* value) { return value == bound; });
}

template <class Pattern>
auto AlongRows(Op reduce, Pattern pattern) {
  return InAnyType([=](Value* value) {
    return Is(reduce, pattern)(value) &&
           value->producer->attributes.axes == Ints{value->type.rank() - 1};
  });
}

// Weights are rounded for the second matmul anyway.
Value* BeforeRounding(Value* weights, DType operands) {
  for (;; weights = weights->producer->operands[0]) {
    const Op op = weights->producer->op;
    const bool rounds = op == Op::kCast && weights->dtype() == operands;
    if (!rounds && op != Op::kReshape && op != Op::kConvert) return weights;
  }
}

bool HaveEqualSizes(const Value* a, const Value* b) {
  return Product(a->shape()) == Product(b->shape());
}

bool IsSoftmaxOfRows(const Node& node) {
  if (!IsOnnx(node, "Softmax")) return false;
  const auto reduces_rows = [&](const Node& inner) {
    return IsReduce(inner.op) && inner.attributes.axes == Ints{node.result()->type.rank() - 1};
  };
  return std::ranges::any_of(node.attributes.body->nodes(), reduces_rows);
}

// The x of exp(x - max(x)) / sum(exp(x - max(x))).
Value* SoftmaxOperand(Value* value) {
  if (IsSoftmaxOfRows(*value->producer))
    return Widened(value->dtype()) == DType::kF32 ? value->producer->operands[0] : nullptr;
  Value* x = nullptr;
  Value* e = nullptr;
  const auto shifted = Is(Op::kSub, InAnyType(Any(x)), AlongRows(Op::kReduceMax, Same(x)));
  const auto power = InAnyType(Named(e, Is(Op::kExp, InAnyType(shifted))));
  const auto sum = AlongRows(Op::kReduceSum, Same(e));
  const bool matches = Is(Op::kDiv, power, sum)(value) ||
                       Is(Op::kMul, power, InAnyType(Is(Op::kReciprocal, sum)))(value);
  return matches && Widened(e->dtype()) == DType::kF32 ? x : nullptr;
}

std::optional<AttentionMatch> MatchWeights(Value* weights, DType operands) {
  weights = BeforeRounding(weights, operands);
  const Node& guard = *weights->producer;
  if (guard.op != Op::kWhere) {
    Value* logits = SoftmaxOperand(weights);
    return logits == nullptr ? std::nullopt : std::optional(AttentionMatch{.logits = logits});
  }
  Value* unguarded = BeforeRounding(guard.operands[2], operands);
  Value* logits = SoftmaxOperand(unguarded);
  if (logits == nullptr || !Exactly(0)(guard.operands[1])) return std::nullopt;
  const auto are_weights = [&](Value* value) {
    return BeforeRounding(value, operands) == unguarded && value->shape() == weights->shape();
  };
  if (Is(Op::kIsNaN, are_weights)(guard.operands[0]))
    return AttentionMatch{.logits = logits, .zeroes = Zeroes::kNaNRows};
  if (Is(Op::kEqual, AlongRows(Op::kReduceMax, Same(logits)),
         Exactly(-HUGE_VAL))(guard.operands[0]))
    return AttentionMatch{.logits = logits, .zeroes = Zeroes::kBlindRows};
  return std::nullopt;
}

// The nearest matmul from which `logits` follow element by element, and the nodes on the way.
Node* FindScores(Value* logits) {
  std::vector<Value*> open = {logits};
  for (size_t i = 0; i < open.size() && i < kMostAttentionNodes; ++i) {
    Node& node = *open[i]->producer;
    if (node.op == Op::kMatMul && open[i]->shape().back() == logits->shape().back()) return &node;
    if (!IsElementwise(node.op) && node.op != Op::kReshape) continue;
    std::ranges::copy_if(node.operands, std::back_inserter(open),
                         [&](const Value* operand) { return HaveEqualSizes(operand, logits); });
  }
  return nullptr;
}

// Whether `value` and all before it are elementwise in the scores.
bool IsElementwiseIn(const AttentionMatch& match, const Value* value, int& budget) {
  const Node& node = *value->producer;
  if (&node == match.scores || !match.Follows(value)) return true;
  if (--budget <= 0) return false;
  return (IsElementwise(node.op) || node.op == Op::kReshape) &&
         HaveEqualSizes(value, match.logits) &&
         std::ranges::all_of(node.operands, [&](const Value* operand) {
           return IsElementwiseIn(match, operand, budget);
         });
}

bool CollectMembers(const Node& node, const Node& matmul, AttentionMatch& match) {
  if (&node == &matmul || !match.members.insert(&node).second) return true;
  const bool fits = &node == match.scores || IsElementwise(node.op) || IsReduce(node.op) ||
                    node.op == Op::kReshape || IsSoftmaxOfRows(node);
  return fits && std::ssize(match.members) <= kMostAttentionNodes &&
         std::ranges::all_of(node.result()->users, [&](const Node* user) {
           return CollectMembers(*user, matmul, match);
         });
}

}  // namespace

Value* Unrounded(Value* value) {
  for (;; value = value->producer->operands[0]) {
    const Node& node = *value->producer;
    const bool widens =
        node.op == Op::kCast && value->dtype() == DType::kF32 && IsHalf(node.operands[0]->dtype());
    if (!widens && node.op != Op::kConvert) return value;
  }
}

Value* Unscaled(Value* value, double& scale) {
  Value* x = nullptr;
  double number = 0;
  const bool divides = Is(Op::kDiv, Any(x), Number(number))(value);
  if ((!divides && !Is(Op::kMul, Any(x), Number(number))(value)) || x->type != value->type)
    return nullptr;
  const double scaled = divides ? scale / number : scale * number;
  // The kernel multiplies it by log2(e).
  const bool is_moderate = std::abs(scaled) > 0x1p-100 && std::abs(scaled) < 0x1p100;
  if (!is_moderate) return nullptr;
  scale = scaled;
  return x;
}

std::optional<AttentionMatch> MatchAttention(const Node& matmul) {
  if (matmul.op != Op::kMatMul || matmul.attributes.transpose_a ||
      Product(matmul.result()->shape()) == 0 || Product(matmul.operands[0]->shape()) == 0) {
    return std::nullopt;
  }
  const Value* weights = matmul.operands[0];
  std::optional<AttentionMatch> match = MatchWeights(matmul.operands[0], weights->dtype());
  if (!match || match->logits->shape().back() != weights->shape().back() ||
      !HaveEqualSizes(match->logits, weights)) {
    return std::nullopt;
  }
  match->scores = FindScores(match->logits);
  if (match->scores == nullptr) return std::nullopt;
  int budget = 4 * kMostAttentionNodes;
  if (!CollectMembers(*match->scores, matmul, *match) ||
      std::ranges::any_of(std::span(matmul.operands).subspan(1),
                          [&](const Value* operand) { return match->Follows(operand); })) {
    match->obstacle = "its scores or its weights are read elsewhere too";
  } else if (!IsElementwiseIn(*match, match->logits, budget)) {
    match->obstacle = "a logit depends on more than its own score";
  } else if (match->scores->operands[0]->dtype() != weights->dtype()) {
    match->obstacle = "its two matmuls have operands of different types";
  }
  return match;
}

}  // namespace opf
