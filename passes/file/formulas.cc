#include "passes/file/formulas.h"

#include <algorithm>

#include "frontend/import/onnx_op.h"
#include "frontend/import/spell.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

bool IsNorm(const Node& node) {
  return IsOnnx(node, "LayerNormalization") || IsOnnx(node, "RMSNormalization");
}

// A scale of ones is what a norm with no scale of its own was given.
std::optional<double> AsNumber(const Value* value) {
  const Tensor* tensor = value->constant();
  if (tensor == nullptr || tensor->elements() == 0) return std::nullopt;
  const auto first = tensor->At<double>(0);
  if (tensor->elements() == 1) return first;
  if (first != 1 || std::ranges::count(tensor->ToVector<double>(), 1) != tensor->elements())
    return std::nullopt;
  return 1;
}

class FormulaReader {
 public:
  FormulaReader(Algebra& algebra, const absl::flat_hash_set<const Node*>* inner)
      : algebra_(algebra), inner_(inner) {}

  Formula Read(Value* value) {
    if (!known_.contains(value)) {
      Formula formula = Compute(value);
      known_.emplace(value, std::move(formula));
    }
    return known_.at(value);
  }

 private:
  bool Opens(const Value* value) const {
    return inner_ == nullptr ? IsAlgebraic(*value->producer) : inner_->contains(value->producer);
  }

  Formula Compute(Value* value) {
    if (const std::optional<double> number = AsNumber(value)) return algebra_.Number(*number);
    if (!Opens(value)) return algebra_.Of(value);
    const Node& node = *value->producer;
    if (node.op == Op::kComposite) return OfComposite(node);
    Formula x = Read(node.operands[0]);
    const auto second = [&] { return Read(node.operands[1]); };
    switch (node.op) {
      case Op::kAdd: return x + second();
      case Op::kSub: return x - second();
      case Op::kMul: return x * second();
      case Op::kDiv: return x * Power(second(), -1);
      case Op::kNeg: return x * -1;
      case Op::kReciprocal: return Power(x, -1);
      case Op::kSqrt: return Power(x, 0.5);
      case Op::kPow: return Power(x, second().is_number() ? second().number() : 0);
      case Op::kCast:
      case Op::kConvert: return x;
      case Op::kRelu: return Bounded(Op::kMax, x, algebra_.Number(0));
      case Op::kMax:
      case Op::kMin: return Bounded(node.op, x, second());
      default: return Applied(node.op, x, IsReduce(node.op) ? node.reduce().axes : Ints());
    }
  }

  // One bound is an atom Relu, and a second one on the other side makes it a clamp.
  Formula Bounded(Op op, const Formula& x, const Formula& bound) {
    if (x.is_number() && !bound.is_number()) return Bounded(op, bound, x);
    if (!bound.is_number()) algebra_.GiveUp();
    const double sign = op == Op::kMax ? 1 : -1;
    const Formula varying = x + -x.number();
    if (varying.terms.size() == 1) {
      const auto& [product, slope] = *varying.terms.begin();
      const Algebra::Atom atom = algebra_.atoms()[product.begin()->first];
      if (product.size() == 1 && product.begin()->second == 2 && atom.op == Op::kRelu &&
          slope * sign < 0) {
        const Formula line = atom.operand * slope + x.number();
        return op == Op::kMin ? Clamped(line, x.number(), bound.number())
                              : Clamped(line, bound.number(), x.number());
      }
    }
    return Applied(Op::kRelu, (x + -bound.number()) * sign) * sign + bound.number();
  }

  Formula OfComposite(const Node& node) {
    if (IsOnnx(node, "Softplus")) return SoftplusFormula(Read(node.operands[0]));
    if (IsNorm(node)) return OfNorm(node);
    const Graph& body = *node.body();
    FormulaReader inside(algebra_, nullptr);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (!body.inputs()[i]->users.empty())
        inside.known_.emplace(body.inputs()[i], Read(node.operands[i]));
    }
    return inside.Read(body.outputs()[0]);
  }

  Formula OfNorm(const Node& node) {
    Graph unused;
    Builder builder(unused);
    const OnnxOp op(*node.spelling()->proto, 0, builder, {});
    const Shape& shape = node.result()->shape();
    const Ints axes =
        Range(builder.Wrap(node.result()).Axis(op.Int("axis", -1)), std::ssize(shape));
    Formula x = Read(node.operands[0]);
    if (IsOnnx(node, "LayerNormalization")) x = x - MeanFormula(x, shape, axes);
    x = RmsFormula(x, shape, axes, op.Float("epsilon", 1e-5F)) * Read(node.operands[1]);
    return node.operands.size() == 3 ? x + Read(node.operands[2]) : x;
  }

  Algebra& algebra_;
  const absl::flat_hash_set<const Node*>* inner_;  // Null inside a composite.
  absl::flat_hash_map<const Value*, Formula> known_;
};

}  // namespace

bool IsAlgebraic(const Node& node) {
  using enum Op;
  if (node.results.size() != 1 || !IsFloat(node.result()->dtype()) || node.operands.empty() ||
      !IsFloat(node.operands[0]->dtype()))
    return false;
  if (node.op == kComposite) {
    const auto fits = [](const Node& inner) {
      return IsAlgebraic(inner) || inner.op == kInput || inner.op == kReturn ||
             (inner.op == kConstant && inner.result()->type.elements() == 1);
    };
    return IsNorm(node) || IsOnnx(node, "Softplus") ||
           std::ranges::all_of(node.body()->nodes(), fits);
  }
  constexpr std::array kOps = {kAdd,  kSub,  kMul,     kDiv,     kNeg,       kReciprocal, kSqrt,
                               kPow,  kMax,  kMin,     kRelu,    kExp,       kLog,        kErf,
                               kTanh, kCast, kConvert, kSigmoid, kReduceSum, kReduceMax};
  return std::ranges::count(kOps, node.op) > 0;
}

Formula ReadFormula(Algebra& algebra, Value* root, const absl::flat_hash_set<const Node*>& inner) {
  return FormulaReader(algebra, &inner).Read(root);
}

Formula SoftplusFormula(const Formula& x) { return Applied(Op::kLog, Applied(Op::kExp, x) + 1); }

Formula MeanFormula(const Formula& x, const Shape& shape, const Ints& axes) {
  Dim count = 1;
  Ints summed;
  for (const int64_t axis : axes) {
    count = count * shape[axis];
    if (shape[axis] != 1) summed.push_back(axis);
  }
  if (!count.is_constant()) x.algebra->GiveUp();
  return Applied(Op::kReduceSum, x, summed) * (1 / static_cast<double>(count.offset()));
}

Formula RmsFormula(const Formula& x, const Shape& shape, const Ints& axes, double epsilon) {
  return x * Power(MeanFormula(x * x, shape, axes) + epsilon, -0.5);
}

}  // namespace opf
