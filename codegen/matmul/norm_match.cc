#include "codegen/matmul/norm_match.h"

#include <algorithm>
#include <cmath>

#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

using namespace pattern;

bool KeepsValue(const Node& node) {
  return node.op == Op::kConvert || (node.op == Op::kCast && IsHalf(node.operands[0]->dtype()) &&
                                     node.result()->dtype() == DType::kF32);
}

Value* BeforeConversions(Value* value) {
  while (KeepsValue(*value->producer)) value = value->producer->operands[0];
  return value;
}

template <class Pattern>
auto Converted(Pattern inner) {
  return [=](Value* value) { return inner(BeforeConversions(value)); };
}

template <class Pattern>
auto MeanOf(Pattern terms, const Shape& shape) {
  const auto is_of_rows = [&shape](Value* sum) {
    return sum->producer->operands[0]->shape() == shape &&
           sum->producer->reduce().axes == Ints{std::ssize(shape) - 1};
  };
  const auto sum = Converted([=](Value* value) {
    return Is(Op::kReduceSum, Converted(terms))(value) && is_of_rows(value);
  });
  const auto count = static_cast<double>(shape.back().constant());
  return Converted([=](Value* value) {
    return Is(Op::kDiv, sum, Exactly(count))(value) || Is(Op::kMul, sum, Exactly(1 / count))(value);
  });
}

auto Same(Value* known) {
  return Converted([known](Value* value) { return value == BeforeConversions(known); });
}

// Whether `root` is sqrt(mean(rows * rows) + epsilon).
bool IsRootMeanSquare(Value* root, Value* rows, double& epsilon) {
  const auto mean = MeanOf(Is(Op::kMul, Same(rows), Same(rows)), rows->shape());
  return Converted(Is(Op::kSqrt, Converted(Is(Op::kAdd, mean, Number(epsilon)))))(root);
}

std::optional<NormMatch> MatchStandardized(Value* value) {
  NormMatch match{};
  Value* root = nullptr;
  const auto inverse = Converted(Is(Op::kReciprocal, Any(root)));
  if ((!Is(Op::kMul, Any(match.x), inverse)(value) &&
       !Is(Op::kDiv, Any(match.x), Any(root))(value)) ||
      match.x->shape() != value->shape() || !IsRootMeanSquare(root, match.x, match.norm.epsilon))
    return std::nullopt;
  if (const Node& last = *BeforeConversions(match.x)->producer; last.op == Op::kSub) {
    match.norm.centers = MeanOf(Same(last.operands[0]), value->shape())(last.operands[1]);
    if (match.norm.centers) match.x = last.operands[0];
  }
  // The earliest 16-bit form of it, in case that was widened and narrowed again.
  for (Value* x = match.x; KeepsValue(*x->producer);) {
    x = x->producer->operands[0];
    if (IsHalf(x->dtype())) match.x = x;
  }
  return match;
}

// Takes in the step in front of those that `gain` and `shift` describe, and gives its input.
Value* TakeAffineStep(const Node& node, std::vector<double>& gain, std::vector<double>& shift) {
  Value* input = nullptr;
  Value* row = nullptr;
  if ((node.op != Op::kMul && node.op != Op::kAdd) ||
      !Is(node.op, Any(input), Const(row))(node.result()) || input->type != node.result()->type)
    return nullptr;
  const std::vector<double> numbers = row->constant()->ToVector<double>();
  if (numbers.size() > 1 &&
      (numbers.size() != gain.size() || row->shape().back() != input->shape().back()))
    return nullptr;
  for (size_t i = 0; i < gain.size(); ++i) {
    const double number = numbers[i % numbers.size()];
    if (node.op == Op::kAdd) shift[i] += gain[i] * number;
    if (node.op == Op::kMul) gain[i] *= number;
  }
  return input;
}

}  // namespace

std::optional<NormMatch> MatchNorm(Value* y) {
  constexpr int64_t kMostColumns = 1 << 15;
  if (!IsHalf(y->dtype()) || y->type.rank() < 2 || y->shape().back().constant() > kMostColumns)
    return std::nullopt;
  std::vector<double> gain(y->shape().back().constant(), 1);
  std::vector<double> shift(gain.size(), 0);
  for (Value* value = y; value != nullptr && (value == y || value->users.size() == 1);) {
    if (std::optional<NormMatch> match = MatchStandardized(value)) {
      if (match->x->type != y->type || !(match->norm.epsilon >= 0)) return std::nullopt;
      return NormMatch{match->x, match->norm, std::move(gain), std::move(shift)};
    }
    const Node& node = *value->producer;
    const bool rounds = node.op == Op::kCast && value->dtype() == y->dtype() &&
                        node.operands[0]->dtype() == DType::kF32;
    value = KeepsValue(node) || rounds ? node.operands[0] : TakeAffineStep(node, gain, shift);
  }
  return std::nullopt;
}

}  // namespace opf
