#include "passes/fusion/affine_steps.h"

#include <cmath>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "ir/graph/builder.h"
#include "ir/graph/walk.h"
#include "passes/linear/constant_checks.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

// A node that reinterprets `input`, or combines it with one number for each plane.
struct AffineStep {
  const Node* node;
  Value* input;
  Value* other = nullptr;
  Shape planes;  // That of the result, with 1 for the last axes, along which `other` is alike.
};

class AffineMerger {
 public:
  explicit AffineMerger(std::span<Node* const> followers)
      : followers_(followers.begin(), followers.end()),
        elements_(followers[0]->result()->type.elements()),
        planes_(
            (followers[0]->result()->shape()[0] * followers[0]->result()->shape()[1]).constant()) {}

  // From `last` backwards.
  std::vector<AffineStep> StepsUpTo(const Node& last) const {
    std::vector<AffineStep> steps;
    for (std::optional<AffineStep> step = AsStep(last); step;
         step = step->input->users.size() == 1 ? AsStep(*step->input->producer) : std::nullopt)
      steps.push_back(*step);
    return steps;
  }

  void Merge(Graph& graph, Node& last, const std::vector<AffineStep>& steps) const {
    Origins origins;
    for (const AffineStep& step : steps) opf::Merge(origins, step.node->origins);
    Builder builder(graph, last, origins);
    std::optional<Expr> scale;
    std::optional<Expr> shift;
    for (const AffineStep& step : steps | std::views::reverse) {
      if (step.other == nullptr) continue;
      const Expr other = Convert(OfEachPlane(builder, step.other, step.planes), DType::kF32);
      if (step.node->op == Op::kMul) {
        scale = scale ? *scale * other : other;
        if (shift) shift = *shift * other;
      } else {
        const Expr term = step.node->op == Op::kSub ? -other : other;
        shift = shift ? *shift + term : term;
      }
    }
    Expr y = Reshape(Convert(builder.Wrap(steps.back().input), DType::kF32),
                     {planes_, elements_ / planes_});
    if (scale) y = y * *scale;
    if (shift) y = y + *shift;
    Graph::ReplaceUses(last.result(),
                       Convert(Reshape(y, last.result()->shape()), last.result()->dtype()));
  }

 private:
  std::optional<AffineStep> AsStep(const Node& node) const {
    const Type& type = node.result()->type;
    if (!followers_.contains(&node) || type.elements() != elements_ ||
        Widened(type.dtype) != DType::kF32)
      return std::nullopt;
    if (node.op == Op::kReshape || node.op == Op::kConvert)
      return AffineStep{&node, node.operands[0]};
    if (node.op != Op::kAdd && node.op != Op::kSub && node.op != Op::kMul) return std::nullopt;
    const size_t side =
        node.op == Op::kSub || followers_.contains(node.operands[0]->producer) ? 0 : 1;
    AffineStep step = {&node, node.operands[side], node.operands[1 - side], type.shape};
    if (step.input->type != type || followers_.contains(step.other->producer) ||
        !IsStatistic(step.other) || (node.op == Op::kMul && !IsNeverInfinite(step.other)))
      return std::nullopt;
    int64_t alike = 1;
    const Shape& other = step.other->shape();
    for (int back = 1; back <= type.rank(); ++back) {
      if (back <= std::ssize(other) && *(other.end() - back) != 1) break;
      alike *= std::exchange(*(step.planes.end() - back), 1).constant();
    }
    return alike % (elements_ / planes_) == 0 ? std::optional(step) : std::nullopt;
  }

  // Whether a few elementwise steps make it of constants and earlier kernels' results.
  static bool IsStatistic(const Value* value) {
    constexpr int kMostSteps = 8;
    return WalkProducers(value, kMostSteps,
                         [](const Node& node) {
                           if (node.op == Op::kFusion || node.op == Op::kConstant)
                             return Visit::kStop;
                           return IsElementwise(node.op) ? Visit::kFollow : Visit::kFound;
                         })
        .found_none();
  }

  // An infinite scale would give terms of both signs, whose sum is NaN. A shift may be anything.
  static bool IsNeverInfinite(Value* scale) {
    using namespace pattern;
    if (scale->constant() != nullptr) return std::isfinite(LargestMagnitude(*scale->constant()));
    Value* variance = nullptr;
    double epsilon = 0;
    return Is(Op::kReciprocal,
              Is(Op::kSqrt, Is(Op::kAdd, Any(variance), Number(epsilon))))(scale) &&
           epsilon > 0;
  }

  // The work on a statistic is repeated for each plane, so that one kernel does all of it.
  Expr OfEachPlane(Builder& builder, Value* value, const Shape& shape) const {
    const Node& node = *value->producer;
    if (value->constant() != nullptr && value->type.rank() == 0) return builder.Wrap(value);
    if (IsElementwise(node.op)) {
      std::vector<Value*> operands = node.operands;
      for (Value*& operand : operands) operand = OfEachPlane(builder, operand, shape);
      return builder.Emit(node.op, std::move(operands), node.attributes, {value->dtype()});
    }
    const Expr all = Expand(builder.Wrap(value), shape);
    const int64_t count = all->type.elements();
    return Reshape(Expand(Reshape(all, {count, 1}), {count, planes_ / count}), {planes_, 1});
  }

  const absl::flat_hash_set<const Node*> followers_;
  const int64_t elements_, planes_;
};

}  // namespace

void MergeAffineSteps(Graph& graph, std::span<Node* const> followers) {
  const AffineMerger merger(followers);
  absl::flat_hash_set<const Node*> seen;
  for (Node* last : followers | std::views::reverse) {
    if (seen.contains(last) || last->op == Op::kReshape || last->op == Op::kConvert) continue;
    const std::vector<AffineStep> steps = merger.StepsUpTo(*last);
    int operations = 0;
    bool has_statistic = false;
    for (const AffineStep& step : steps) {
      seen.insert(step.node);
      if (step.other == nullptr) continue;
      ++operations;
      has_statistic |= step.other->constant() == nullptr;
    }
    if (operations > 1 && has_statistic) merger.Merge(graph, *last, steps);
  }
}

}  // namespace opf
