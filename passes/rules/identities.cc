#include <algorithm>
#include <cmath>

#include "frontend/import/spell.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

// Exporters write a GroupNorm as an InstanceNormalization with a vector of ones, and one of zeros.
auto Repeated(double& number) {
  return [&number](Value* value) {
    constexpr int64_t kMostElements = 256;
    const Tensor* tensor = value->constant();
    if (tensor == nullptr || tensor->elements() == 0 || tensor->elements() > kMostElements)
      return false;
    const std::string_view bytes = tensor->view();
    const size_t width = ByteWidth(tensor->dtype());
    number = tensor->At<double>(0);
    return bytes.substr(width) == bytes.substr(0, bytes.size() - width);
  };
}

// x op neutral is x, unless the constant widens it.
Rule NeutralOperand(std::string name, Op op, double neutral) {
  const auto apply = [=](Rewriter& r) -> Replacement {
    Value* x = nullptr;
    double number = 0;
    if (!Is(op, Any(x), Repeated(number))(r.root()) || number != neutral ||
        x->type != r.root()->type)
      return {};
    return x;
  };
  return {std::move(name), {op}, apply};
}

// Whether `node` makes infinities of opposite signs of the two zeros in `x`.
bool DividesBy(const Node& node, const Value* x) {
  double exponent = 0;
  if (node.op == Op::kPow || IsOnnx(node, "Pow"))
    return node.operands[0] == x && (!Number(exponent)(node.operands[1]) || exponent < 0);
  return node.op == Op::kReciprocal || (node.op == Op::kDiv && node.operands[1] == x);
}

bool DropsSignOfZero(const Node& node) {
  using enum Op;
  if (node.op == kComposite) {
    return std::ranges::any_of(node.body()->nodes(), [](const Node& inner) {
      return inner.op == kReduceSum || Info(inner.op).kind == OpKind::kContraction;
    });
  }
  return node.op == kAbs || node.op == kExp || node.op == kSigmoid || node.op == kReduceSum ||
         Info(node.op).predicate || Info(node.op).kind == OpKind::kContraction;
}

// It also holds when there is too much to search.
bool MayBecomeDivisor(const Value* start) {
  constexpr size_t kMostValues = 64;
  std::vector<const Value*> values = {start};
  for (size_t i = 0; i < values.size() && i < kMostValues; ++i) {
    for (const Node* user : values[i]->users) {
      if (DividesBy(*user, values[i])) return true;
      if (DropsSignOfZero(*user)) continue;
      for (const Value* result : user->result_values()) {
        if (std::ranges::count(values, result) == 0) values.push_back(result);
      }
    }
  }
  return values.size() > kMostValues;
}

// Adding +0 makes +0 of -0. The two are equal, but their reciprocals are not.
Replacement DropZeroTerm(Rewriter& r) {
  Value* x = nullptr;
  double term = 0;
  const Op op = r.node().op;
  if (!Is(op, Any(x), Repeated(term))(r.root()) || term != 0 || x->type != r.root()->type)
    return {};
  if (IsFloat(x->dtype()) && std::signbit(term) == (op == Op::kSub) && MayBecomeDivisor(r.root()))
    return r.Decline("it may change the sign of a zero that is a divisor later");
  return x;
}

Replacement CancelInvolution(Rewriter& r) {
  Value* x = nullptr;
  const Op op = r.node().op;
  return Is(op, Is(op, Any(x)))(r.root()) ? x : Replacement();
}

Replacement DropRepeat(Rewriter& r) {
  Value* inner = nullptr;
  const Op op = r.node().op;
  return Is(op, From(op, inner))(r.root()) ? inner : Replacement();
}

Replacement MergeReshapes(Rewriter& r) {
  Value* x = nullptr;
  if (!Is(Op::kReshape, Is(Op::kReshape, Any(x)))(r.root())) return {};
  r.Absorb(r.operand(0));
  return Reshape(r.Wrap(x), r.root().shape());
}

Replacement MergeTransposes(Rewriter& r) {
  Value* x = nullptr;
  if (!Is(Op::kTranspose, Is(Op::kTranspose, Any(x)))(r.root())) return {};
  Ints order = r.node().transpose().order;
  for (int64_t& axis : order) axis = r.operand(0)->producer->transpose().order[axis];
  r.Absorb(r.operand(0));
  return Transpose(r.Wrap(x), order);
}

Replacement TransposeAsReshape(Rewriter& r) {
  Ints moved = r.node().transpose().order;
  std::erase_if(moved, [&](int64_t axis) { return r.operand(0).dim(axis) == 1; });
  if (!std::ranges::is_sorted(moved) || !r.root()->type.is_static()) return {};
  return Reshape(r.operand(0), r.root().shape());
}

// Whether it is a run of its operand along `axis`, and all of it along the others.
bool IsRunAlong(const Value* part, int64_t axis) {
  const Node& node = *part->producer;
  if (node.op != Op::kSlice || !part->type.is_static()) return false;
  Shape shape = node.operands[0]->shape();
  shape[axis] = part->shape()[axis];
  return shape == part->shape() && node.slice().steps == Ints(shape.size(), 1);
}

// A Concat need not copy the parts of a Split that it joins again.
Replacement JoinSlices(Rewriter& r) {
  if (r.options().portable || r.node().role != Role::kNone) return {};
  const int64_t axis = r.node().concat().axis;
  const auto first_of = [&](const Value* part) { return part->producer->slice().starts[axis]; };
  const std::vector<Value*>& given = r.node().operands;
  const auto are_neighbours = [&](const Value* left, const Value* right) {
    return IsRunAlong(left, axis) && IsRunAlong(right, axis) &&
           left->producer->operands[0] == right->producer->operands[0] &&
           first_of(left) + left->shape()[axis] == first_of(right);
  };
  if (std::ranges::adjacent_find(given, are_neighbours) == given.end()) return {};
  std::vector<Expr> parts;
  for (size_t first = 0, last = 0; first < given.size(); first = ++last) {
    Dim count = given[first]->shape()[axis];
    while (last + 1 < given.size() && are_neighbours(given[last], given[last + 1]))
      count = count + given[++last]->shape()[axis];
    parts.push_back(first == last ? r.Wrap(given[first])
                                  : Slice(r.Wrap(given[first]->producer->operands[0]), axis,
                                          first_of(given[first]), count));
  }
  return Concat(parts, axis);
}

bool HoldsEveryValueOf(DType wide, DType narrow) {
  if (narrow == DType::kBool) return true;
  if (IsFloat(narrow)) return IsFloat(wide) && BitWidth(wide) > BitWidth(narrow);
  return IsInteger(wide) && BitWidth(wide) > BitWidth(narrow) &&
         (IsSigned(wide) || !IsSigned(narrow));
}

Replacement MergeCasts(Rewriter& r) {
  Value* x = nullptr;
  if (!Is(Op::kCast, Is(Op::kCast, Any(x)))(r.root())) return {};
  if (!HoldsEveryValueOf(r.operand(0).dtype(), x->dtype())) return {};
  r.Absorb(r.operand(0));
  return Cast(r.Wrap(x), r.root().dtype());
}

// Lets a library's epilogue take a Clip that is a ReLU.
Replacement MaxAsRelu(Rewriter& r) {
  Value* x = nullptr;
  if (!Is(Op::kMax, Any(x), Exactly(0))(r.root()) || x->type != r.root()->type) return {};
  return IsFloat(x->dtype()) ? Apply(Op::kRelu, r.Wrap(x)) : Replacement();
}

// Only a power of two has an exact reciprocal.
Replacement DivAsMul(Rewriter& r) {
  Value* x = nullptr;
  double divisor = 0;
  if (r.options().portable || !Is(Op::kDiv, Any(x), Number(divisor))(r.root())) return {};
  const DType dtype = x->dtype();
  int exponent = 0;
  if (!IsFloat(dtype) || x->type != r.root()->type ||
      std::abs(std::frexp(divisor, &exponent)) != 0.5 || !std::isfinite(1 / divisor) ||
      RoundTo(dtype, 1 / divisor) != 1 / divisor) {
    return {};
  }
  return r.Wrap(x) * (1 / divisor);
}

}  // namespace

std::vector<Rule> IdentityRules() {
  return {
      NeutralOperand("mul-by-one", Op::kMul, 1),
      NeutralOperand("div-by-one", Op::kDiv, 1),
      // These two can change the sign of a zero.
      {"add-zero", {Op::kAdd}, DropZeroTerm, Numerics::kReorders},
      {"sub-zero", {Op::kSub}, DropZeroTerm, Numerics::kReorders},
      NeutralOperand("and-true", Op::kAnd, 1),
      NeutralOperand("or-false", Op::kOr, 0),
      {"cancel-involution", {Op::kNeg, Op::kNot, Op::kBitwiseNot}, CancelInvolution},
      {"drop-repeat", {Op::kRelu, Op::kAbs, Op::kFloor, Op::kCeil, Op::kRound}, DropRepeat},
      {"merge-reshapes", {Op::kReshape}, MergeReshapes},
      {"merge-transposes", {Op::kTranspose}, MergeTransposes},
      {"transpose-as-reshape", {Op::kTranspose}, TransposeAsReshape},
      {"join-slices", {Op::kConcat}, JoinSlices},
      {"merge-casts", {Op::kCast}, MergeCasts},
      {"max-as-relu", {Op::kMax}, MaxAsRelu},
      {"div-as-mul", {Op::kDiv}, DivAsMul},
  };
}

}  // namespace opf
