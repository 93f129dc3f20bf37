#include "codegen/matmul/like_epilogues.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "ir/graph/counterparts.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

constexpr int kMostSideSteps = 4;

bool AreComputedAlike(const Counterparts& values) {
  return std::ranges::all_of(values, [&](const Value* value) {
    return IsElementwise(value->producer->op) && value->producer->op == values[0]->producer->op &&
           value->type == values[0]->type &&
           value->producer->operands[0]->dtype() == values[0]->producer->operands[0]->dtype();
  });
}

bool IsOneForAllColumns(const Counterparts& values) {
  return AreOneValue(values) && (values[0]->type.rank() == 0 || values[0]->shape().back() == 1);
}

bool AreConstantRows(const Counterparts& values, const Shape& shape) {
  return std::ranges::all_of(
      values, [&](const Value* value) { return IsBias(value->shape(), shape) && IsWeight(value); });
}

bool CanGoSideBySide(const Counterparts& values, const Shape& shape, int steps) {
  if (IsOneForAllColumns(values) || AreConstantRows(values, shape)) return true;
  return steps > 0 && AreComputedAlike(values) &&
         std::ranges::all_of(Range(0, std::ssize(values[0]->producer->operands)), [&](int64_t i) {
           return CanGoSideBySide(OperandsAt(values, i), shape, steps - 1);
         });
}

// `known` stand for `joined`.
Expr SideBySide(const Counterparts& values, const Counterparts& known, Expr joined) {
  Builder& builder = joined.builder();
  const Shape& shape = known[0]->shape();
  if (values == known) return joined;
  if (IsOneForAllColumns(values)) return builder.Wrap(values[0]);
  if (AreConstantRows(values, shape)) {
    std::vector<Expr> rows;
    for (Value* value : values)
      rows.push_back(
          Expand(Reshape(builder.Wrap(value), {value->type.elements()}), {shape.back()}));
    return Concat(rows, 0);
  }
  const Node& node = *values[0]->producer;
  std::vector<Value*> operands;
  operands.reserve(node.operands.size());
  for (size_t i = 0; i < node.operands.size(); ++i)
    operands.push_back(SideBySide(OperandsAt(values, i), known, joined));
  return builder.Emit(node.op, std::move(operands), {}, {values[0]->dtype()});
}

std::optional<Counterparts> NextStep(const Counterparts& values) {
  Counterparts next;
  for (const Value* value : values) {
    if (value->users.size() != 1 || !IsElementwise(value->users[0]->op)) return std::nullopt;
    next.push_back(value->users[0]->result());
  }
  const Shape& shape = values[0]->shape();
  if (!AreComputedAlike(next) || next[0]->shape() != shape) return std::nullopt;
  for (size_t i = 0; i < next[0]->producer->operands.size(); ++i) {
    const Counterparts operands = OperandsAt(next, i);
    if (operands != values && !CanGoSideBySide(operands, shape, kMostSideSteps))
      return std::nullopt;
  }
  return next;
}

}  // namespace

LikeEpilogues::LikeEpilogues(const std::vector<Node*>& matmuls) : steps_(1) {
  for (const Node* matmul : matmuls) steps_[0].push_back(matmul->result());
  while (const std::optional<Counterparts> next = NextStep(steps_.back())) steps_.push_back(*next);
  // What is stored should be bytes, if they pass through any.
  const auto bytes =
      std::ranges::find_if(steps_ | std::views::reverse,
                           [](const Counterparts& step) { return IsByte(step[0]->dtype()); });
  results_ = steps_.back();
  if (bytes != steps_.rend()) steps_.erase(bytes.base(), steps_.end());
}

Origins LikeEpilogues::origins() const {
  Origins origins;
  for (const Value* value : steps_ | std::views::join) Merge(origins, value->producer->origins);
  return origins;
}

Expr LikeEpilogues::Apply(Expr sums) const {
  for (size_t i = 1; i < steps_.size(); ++i) sums = SideBySide(steps_[i], steps_[i - 1], sums);
  return sums;
}

}  // namespace opf
