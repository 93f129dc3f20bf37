#include "passes/rewrite/attention_match.h"

#include <algorithm>
#include <cmath>

#include "frontend/import/spell.h"
#include "ir/graph/walk.h"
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
           value->producer->reduce().axes == Ints{value->type.rank() - 1};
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
    return IsReduce(inner.op) && inner.reduce().axes == Ints{node.result()->type.rank() - 1};
  };
  return std::ranges::any_of(node.body()->nodes(), reduces_rows);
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
  return WalkProducers(logits, kMostAttentionNodes,
                       [&](const Node& node) {
                         if (!HaveEqualSizes(node.result(), logits)) return Visit::kStop;
                         if (node.op == Op::kMatMul &&
                             node.result()->shape().back() == logits->shape().back())
                           return Visit::kFound;
                         return FollowIf(IsElementwise(node.op) || node.op == Op::kReshape);
                       })
      .found;
}

bool AreLogitsElementwise(const AttentionMatch& match) {
  return WalkProducers(
             match.logits, kMostAttentionNodes,
             [&](const Node& node) {
               if (&node == match.scores || !match.members.contains(&node)) return Visit::kStop;
               const bool is_elementwise = IsElementwise(node.op) || node.op == Op::kReshape;
               return is_elementwise && HaveEqualSizes(node.result(), match.logits) ? Visit::kFollow
                                                                                    : Visit::kFound;
             })
      .found_none();
}

// Returns whether all that follows from the scores ends in `matmul`.
bool CollectMembers(const Node& matmul, AttentionMatch& match) {
  const Walked walked =
      WalkUsers(match.scores->result(), kMostAttentionNodes, [&](const Node& node) {
        if (&node == &matmul) return Visit::kStop;
        const bool fits = IsElementwise(node.op) || IsReduce(node.op) || node.op == Op::kReshape ||
                          IsSoftmaxOfRows(node);
        return fits ? Visit::kFollow : Visit::kFound;
      });
  match.members = {walked.followed.begin(), walked.followed.end()};
  match.members.insert(match.scores);
  return walked.found_none() && std::ssize(match.members) <= kMostAttentionNodes;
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
  if (matmul.op != Op::kMatMul || matmul.matmul().transpose_a ||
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
  if (!CollectMembers(matmul, *match) ||
      std::ranges::any_of(std::span(matmul.operands).subspan(1),
                          [&](const Value* operand) { return match->Follows(operand); })) {
    match->obstacle = "its scores or its weights are read elsewhere too";
  } else if (!AreLogitsElementwise(*match)) {
    match->obstacle = "a logit depends on more than its own score";
  } else if (match->scores->operands[0]->dtype() != weights->dtype()) {
    match->obstacle = "its two matmuls have operands of different types";
  }
  return match;
}

}  // namespace opf
