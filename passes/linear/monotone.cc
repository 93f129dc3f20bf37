// max(f(x)) = f(max(x)) if f rises, and f(min(x)) if it falls. Then f runs on far fewer elements.
// Where it does either, as the signs s of a scale say, that is f(s * max(s * x)).
#include <algorithm>
#include <cmath>
#include <ranges>

#include "frontend/import/spell.h"
#include "ir/eval/evaluator.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

// A maximum or a minimum of `x`: over whole axes, or in windows that may be padded.
struct Extreme {
  const Node* reduce;
  const Node* window = nullptr;
  const Node* pad = nullptr;
  Value* x;

  explicit Extreme(const Node& node) : reduce(&node), x(node.operands[0]) {
    if (x->producer->op != Op::kWindow || x->users.size() > 1) return;
    window = x->producer;
    x = window->operands[0];
    const Node& before = *x->producer;
    if (before.op != Op::kPad || x->users.size() > 1 || before.operands[1]->constant() == nullptr ||
        before.operands[1]->constant()->view() != ReduceIdentity(node.op, x->dtype()).view())
      return;
    pad = &before;
    x = pad->operands[0];
  }

  // Whether it has fewer results than `x` has elements, and each is one of those elements.
  bool Shrinks() const {
    const Shape& windows = reduce->operands[0]->shape();
    const auto is_filled = [&](int64_t axis) {
      return windows[axis].is_constant() && windows[axis] != 0;
    };
    if (!std::ranges::all_of(reduce->reduce().axes, is_filled)) return false;
    if (window == nullptr) return true;
    for (int axis = 0; pad != nullptr && axis < x->type.rank(); ++axis) {
      if (!Slides(axis) && x->shape()[axis] != pad->result()->shape()[axis]) return false;
    }
    bool strides = false;
    for (size_t i = 0; i < window->window().axes.size(); ++i) {
      const int64_t axis = window->window().axes[i];
      const int64_t step = window->window().steps[i];
      strides |= step > 1 || windows[axis] == 1;
      if (pad == nullptr) continue;
      const Dim& before = pad->pad().before[axis];
      if (window->window().dilations[i] > 1 ||
          !(windows[x->type.rank() + i] - before - 1).IsNonNegative() ||
          !(x->shape()[axis] + before - (windows[axis] - 1) * step - 1).IsNonNegative())
        return false;
    }
    return strides;
  }

  bool HasDisjointWindows() const {
    if (window == nullptr || pad != nullptr) return false;
    const Shape& windows = window->result()->shape();
    return std::ranges::equal(std::span(windows).subspan(x->type.rank()), window->window().steps,
                              [](const Dim& size, int64_t step) { return size == step; });
  }

  bool Slides(int64_t axis) const {
    return window != nullptr && std::ranges::count(window->window().axes, axis) > 0;
  }

  bool IsUniform(const Value* constant) const {
    const int missing = x->type.rank() - constant->type.rank();
    for (int axis = missing; axis < x->type.rank(); ++axis) {
      if (constant->shape()[axis - missing] != 1 &&
          (Slides(axis) || std::ranges::count(reduce->reduce().axes, axis) > 0))
        return false;
    }
    return true;
  }

  Expr Of(Expr other, Op op) const {
    Builder& builder = other.builder();
    const auto again = [&](const Node& node, std::vector<Value*> operands) {
      return builder.Emit(node.op, std::move(operands), node.attributes,
                          {other.dtype(), node.result()->shape()});
    };
    if (pad != nullptr)
      other = again(*pad, {other, builder.Constant(ReduceIdentity(op, other.dtype()))});
    if (window != nullptr) other = again(*window, {other});
    return Reduce(op, other, reduce->reduce().axes);
  }
};

struct MonotoneStep {
  const Node* node;
  size_t side;  // The operand that varies.
  bool falls;
  bool has_both_signs = false;  // It is a scale, which rises in some places and falls in others.

  Value* input() const { return node->operands[side]; }
  // A leaky ReLU also compares and scales it.
  size_t reads() const { return node->op == Op::kWhere ? 3 : 1; }

  Expr Of(Expr x) const {
    std::vector<Value*> operands = node->operands;
    operands[side] = x;
    for (size_t i = 0; node->op == Op::kWhere && i < side; ++i) {
      const Node& part = *operands[i]->producer;
      operands[i] = Apply(part.op, x, x.builder().Wrap(part.operands[1]));
    }
    return x.builder().Emit(node->op, operands, {}, {node->result()->dtype()});
  }
};

// where(x < 0, x * slope, x), with a positive slope.
bool IsLeakyRelu(const Node& node) {
  using namespace pattern;
  const auto takes_x = [&](Op op, size_t operand, double& number) {
    const Value* part = node.operands[operand];
    return part->producer->op == op && part->users.size() == 1 &&
           part->producer->operands[0] == node.operands[2] &&
           part->shape() == node.operands[2]->shape() &&
           Number(number)(part->producer->operands[1]);
  };
  double limit = 0;
  double slope = 0;
  return node.op == Op::kWhere && takes_x(Op::kLess, 0, limit) && takes_x(Op::kMul, 1, slope) &&
         limit == 0 && slope > 0 && std::isfinite(slope);
}

std::optional<MonotoneStep> AsMonotone(const Node& node, const Extreme& extreme) {
  using enum Op;
  for (const Op op : {kRelu, kTanh, kSigmoid, kExp, kExpm1, kErf, kAtan, kSinh, kAsinh, kFloor,
                      kCeil, kRound, kConvert, kNeg}) {
    if (node.op == op) return MonotoneStep{&node, 0, op == kNeg};
  }
  if (IsLeakyRelu(node)) return MonotoneStep{&node, 2, false};
  const bool scales = node.op == kMul || node.op == kDiv;
  if (!scales && node.op != kAdd && node.op != kSub && node.op != kMax && node.op != kMin)
    return std::nullopt;
  const size_t side = node.operands[0]->constant() != nullptr && node.op != kDiv ? 1 : 0;
  const Value* constant = node.operands[1 - side];
  if (constant->constant() == nullptr || node.operands[side]->type != node.result()->type ||
      !extreme.IsUniform(constant) || constant->type.elements() == 0)
    return std::nullopt;
  const std::vector<double> numbers = constant->constant()->ToVector<double>();
  const auto is_usable = [&](double number) {
    return std::isfinite(number) && (!scales || number != 0);
  };
  if (!std::ranges::all_of(numbers, is_usable)) return std::nullopt;
  const auto [least, largest] = std::ranges::minmax(numbers);
  if (scales && least < 0 && largest > 0) return MonotoneStep{&node, side, false, true};
  return MonotoneStep{&node, side, scales ? numbers[0] < 0 : node.op == kSub && side == 1};
}

bool HoldsMatMul(const Node& node) {
  return Info(node.op).kind == OpKind::kContraction ||
         (node.body() != nullptr && std::ranges::any_of(node.body()->nodes(), HoldsMatMul));
}

// From the last to the first. Cheap steps at the start stay where an epilogue takes them for free.
std::vector<MonotoneStep> StepsWorthMoving(const Value* x, const Extreme& extreme, bool in_file) {
  constexpr size_t kMostSteps = 16;
  constexpr int kCheap = 3;
  std::vector<MonotoneStep> steps;
  const auto has_no_other_reader = [&] {
    return x->users.size() == (steps.empty() ? 1 : steps.back().reads());
  };
  while (has_no_other_reader() && steps.size() < kMostSteps) {
    const std::optional<MonotoneStep> step = AsMonotone(*x->producer, extreme);
    if (!step || (in_file && step->node->op == Op::kConvert)) break;
    steps.push_back(*step);
    x = step->input();
  }
  // A convolution's epilogue takes the pool too, and so is shorter with the steps behind that.
  const bool pools_conv =
      !in_file && IsConv(x->producer->op) && extreme.HasDisjointWindows() && has_no_other_reader();
  const bool has_epilogue = in_file ? HoldsMatMul(*x->producer) : !pools_conv;
  // Only there do the signs cost nothing, as they fold into the weights.
  if (!pools_conv)
    steps.erase(std::ranges::find_if(steps, &MonotoneStep::has_both_signs), steps.end());
  // Moving those that follow the convolution directly would leave their signs there, without end.
  while (!steps.empty() && steps.back().has_both_signs) steps.pop_back();
  const auto is_cheap = [](const Node& node) {
    return Info(node.op).cost <= kCheap || node.op == Op::kDiv;
  };
  while (has_epilogue && !steps.empty() && is_cheap(*steps.back().node)) steps.pop_back();
  return steps;
}

// A composite that is one extreme and perhaps a Reshape.
std::optional<Extreme> ExtremeOf(const Node& node) {
  if (node.op != Op::kComposite) return Extreme(node);
  const Graph& body = *node.body();
  const Node* last = body.outputs()[0]->producer;
  if (last->op == Op::kReshape) last = last->operands[0]->producer;
  if (node.results.size() > 1 || (last->op != Op::kReduceMax && last->op != Op::kReduceMin))
    return std::nullopt;
  const Extreme extreme(*last);
  if (extreme.x != body.inputs()[0]) return std::nullopt;
  return extreme;
}

Replacement MonotoneAfterExtreme(Rewriter& r) {
  const Node& node = r.node();
  const bool is_closed = node.op == Op::kComposite;
  const std::optional<Extreme> extreme = ExtremeOf(node);
  if (!extreme || !IsFloat(r.root().dtype()) || !extreme->Shrinks()) return {};
  const std::vector<MonotoneStep> steps =
      StepsWorthMoving(is_closed ? node.operands[0] : extreme->x, *extreme, is_closed);
  const auto is_shaped = [](const MonotoneStep& step) {
    return step.node->operands.size() == 2 && step.node->operands[1 - step.side]->type.rank() > 0;
  };
  const int rank = extreme->x->type.rank();
  if (steps.empty() || (r.root().rank() < rank && std::ranges::any_of(steps, is_shaped))) return {};
  const bool falls = std::ranges::count_if(steps, &MonotoneStep::falls) % 2 == 1;
  const Op op = (extreme->reduce->op == Op::kReduceMax) != falls ? Op::kReduceMax : Op::kReduceMin;
  for (const MonotoneStep& step : steps) r.Absorb(step.node->result());
  if (is_closed && falls && !node.composite().name.starts_with("Reduce"))
    return r.Decline("the function falls, and ONNX has no pooling by the minimum");

  std::vector<Value*> operands = node.operands;
  const auto directed = [&](Expr x) {
    for (const MonotoneStep& step : steps) {
      if (step.has_both_signs)
        x = x * Convert(Apply(Op::kSign, r.Wrap(step.node->operands[1 - step.side])), x.dtype());
    }
    return x;
  };
  operands[0] = directed(r.Wrap(steps.back().input()));
  Expr y = !is_closed ? extreme->Of(r.Wrap(operands[0]), op)
                      : Respell(r, r.options().opset, node, operands, {},
                                falls ? Info(op).name : node.composite().name);
  // The positions in a window are trailing axes, which constants do not have.
  if (y.rank() > rank) y = Reshape(y, Shape(y.shape().begin(), y.shape().begin() + rank));
  y = directed(y);
  for (const MonotoneStep& step : steps | std::views::reverse) y = step.Of(y);
  return Reshape(y, r.root().shape());
}

}  // namespace

// A library's tanh need not rise in its last bit.
Rule MonotoneAfterExtremeRule() {
  return {"monotone-after-extreme",
          {Op::kReduceMax, Op::kReduceMin, Op::kComposite},
          MonotoneAfterExtreme,
          Numerics::kReorders};
}

}  // namespace opf
