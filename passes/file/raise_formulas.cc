// Activations, norms and softmax that an exporter spelled out become one operator. They are found
// by their formula, so the order and the grouping of the nodes do not matter.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "frontend/import/spell.h"
#include "passes/file/file_rules.h"
#include "passes/file/formulas.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

using NodeSet = absl::flat_hash_set<const Node*>;

struct Raised {
  std::string op_type;
  int least_opset = 0;
  OnnxAttributes attributes;
  Shape parameter_shape;  // Of a norm.
  Value* scale = nullptr;
  Value* bias = nullptr;
};

// The nodes that compute the root, and that nothing else reads. Readers come first.
std::vector<const Node*> PrivateNodes(const Node& root) {
  constexpr size_t kMostNodes = 20;
  std::vector<const Node*> nodes = {&root};
  const auto is_member = [&](const Node* node) { return std::ranges::count(nodes, node) > 0; };
  for (size_t i = 0; i < nodes.size() && nodes.size() < kMostNodes; ++i) {
    for (const Value* operand : nodes[i]->operands) {
      if (!is_member(operand->producer) && IsAlgebraic(*operand->producer) &&
          std::ranges::all_of(operand->users, is_member))
        nodes.push_back(operand->producer);
    }
  }
  return nodes;
}

NodeSet NodesAfter(const Value* x, const std::vector<const Node*>& nodes) {
  NodeSet after;
  const auto follows = [&](const Value* value) {
    return value == x || after.contains(value->producer);
  };
  for (const Node* node : nodes | std::views::reverse) {
    if (std::ranges::any_of(node->operands, follows)) after.insert(node);
  }
  return after;
}

std::optional<Raised> MatchActivation(const Formula& formula, const Formula& x, DType dtype) {
  // ONNX Runtime loads the steps in fp64, but not these operators.
  if (dtype == DType::kF64) return std::nullopt;
  const auto since = [&](int opset) { return dtype == DType::kBF16 ? 22 : opset; };
  const auto is = [&](const Formula& other) { return x.algebra->AreEqual(formula, other); };
  const Formula inner = (x + Power(x, 3) * 0.044715) * std::sqrt(2 / std::numbers::pi);
  const Formula hard_sigmoid = Clamped(x * (1.0 / 6) + 0.5, 0, 1);
  if (is(x * 0.5 * (Applied(Op::kErf, x * (1 / std::numbers::sqrt2)) + 1)))
    return Raised{"Gelu", 20};
  if (is(x * 0.5 * (Applied(Op::kTanh, inner) + 1)))
    return Raised{"Gelu", 20, {{"approximate", "tanh"}}};
  if (is(x * hard_sigmoid)) return Raised{"HardSwish", since(14)};
  if (is(hard_sigmoid)) return Raised{"HardSigmoid", since(6), {{"alpha", 1.0 / 6}}};
  if (is(x * Applied(Op::kTanh, SoftplusFormula(x)))) return Raised{"Mish", since(18)};
  if (is(x * Applied(Op::kSigmoid, x))) return Raised{"Swish", 24};
  return std::nullopt;
}

// Without the maximum, an infinite element makes NaN of itself only, not of its whole row.
std::optional<Raised> MatchSoftmax(const Formula& formula, const Formula& x, const Ints& axes,
                                   int rank) {
  const Formula exponential = Applied(Op::kExp, x - Applied(Op::kReduceMax, x, axes));
  const Formula softmax = exponential * Power(Applied(Op::kReduceSum, exponential, axes), -1);
  if (axes.size() != 1 || !x.algebra->AreEqual(formula, softmax)) return std::nullopt;
  return Raised{"Softmax", axes[0] == rank - 1 ? 1 : 13, {{"axis", axes[0]}}};
}

// `parameters` are the other values in the formula, and null.
std::optional<Raised> MatchNorm(const Formula& formula, Value* input, const Ints& axes,
                                double epsilon, const std::vector<Value*>& parameters) {
  Algebra& algebra = *formula.algebra;
  const Shape& shape = input->shape();
  const Shape trailing(shape.begin() + axes[0], shape.end());
  const auto fits = [&](const Value* value) {
    return value == nullptr ||
           (value->dtype() == input->dtype() && Product(value->shape()) == Product(trailing) &&
            value->type.rank() >= std::ssize(trailing) &&
            std::equal(trailing.rbegin(), trailing.rend(), value->shape().rbegin()));
  };
  // The operators work in fp32, which would be less than fp64 does.
  if (axes != Range(axes[0], std::ssize(shape)) || !std::ranges::all_of(parameters, fits) ||
      input->dtype() == DType::kF64 || !Product(trailing).is_constant())
    return std::nullopt;
  const Formula x = algebra.Of(input);
  const Formula mean = MeanFormula(x, shape, axes);
  const Formula variance = MeanFormula(x * x, shape, axes) - mean * mean;
  const std::array<Formula, 3> cores = {RmsFormula(x, shape, axes, epsilon),
                                        RmsFormula(x - mean, shape, axes, epsilon),
                                        (x - mean) * Power(variance + epsilon, -0.5)};
  const OnnxAttributes attributes = {{"axis", -std::ssize(axes)}, {"epsilon", epsilon}};
  for (size_t i = 0; i < cores.size() * parameters.size() * parameters.size(); ++i) {
    const size_t core = i % cores.size();
    Value* scale = parameters[i / cores.size() % parameters.size()];
    Value* bias = parameters[i / cores.size() / parameters.size()];
    Formula candidate = scale == nullptr ? cores[core] : cores[core] * algebra.Of(scale);
    if (bias != nullptr) candidate = candidate + algebra.Of(bias);
    if (!algebra.AreEqual(formula, candidate)) continue;
    if (core > 0) return Raised{"LayerNormalization", 17, attributes, trailing, scale, bias};
    if (bias == nullptr) return Raised{"RMSNormalization", 23, attributes, trailing, scale};
  }
  return std::nullopt;
}

// A formula's constants were rounded to its type, and may have been multiplied since.
double ToleranceFor(DType dtype) {
  if (IsHalf(dtype)) return dtype == DType::kF16 ? 8e-4 : 6e-3;
  return dtype == DType::kF32 ? 5e-7 : 1e-14;
}

// Rules out most candidates, such as a residual sum, before any formula is built: besides `x`, an
// operator reads only numbers and what is the same for every row.
bool ReadsOneTensor(const Value* x, const NodeSet& inner) {
  const auto is_other_tensor = [&](const Value* operand) {
    return operand != x && operand->constant() == nullptr && !inner.contains(operand->producer) &&
           operand->type == x->type && !IsSameForAllRows(operand);
  };
  return std::ranges::none_of(inner, [&](const Node* node) {
    return std::ranges::any_of(node->operands, is_other_tensor);
  });
}

std::optional<Raised> MatchFormula(Value* root, Value* x, const NodeSet& inner) {
  const auto is_cast = [](const Node* node) { return node->op == Op::kCast; };
  const auto rounds_coarsely = [&](const Node* node) {
    return node->result()->dtype() != x->dtype() && IsHalf(node->result()->dtype());
  };
  const auto reduces = [](const Node* node) {
    return node->body() != nullptr &&
           std::ranges::any_of(node->body()->nodes(), IsReduce, &Node::op);
  };
  const bool has_rows = std::ranges::any_of(inner, reduces);
  Algebra algebra(ToleranceFor(has_rows ? Widened(x->dtype()) : x->dtype()));
  const Formula formula = ReadFormula(algebra, root, inner);
  if (algebra.has_given_up() || std::ranges::any_of(inner, rounds_coarsely)) return std::nullopt;
  std::vector<Value*> parameters = {nullptr};
  Ints axes;
  double epsilon = 0;
  for (const Algebra::Atom& atom : algebra.atoms()) {
    if (atom.op == Op::kInput && atom.value != x) parameters.push_back(atom.value);
    if (atom.op == Op::kReduceSum) axes = atom.axes;
    if (atom.op == Op::kPow) epsilon = atom.operand.number();
  }
  // Only a norm can say that it works in a wider type.
  if (std::ranges::none_of(inner, is_cast)) {
    if (axes.empty()) return MatchActivation(formula, algebra.Of(x), x->dtype());
    if (auto softmax = MatchSoftmax(formula, algebra.Of(x), axes, x->type.rank())) return softmax;
  }
  if (axes.empty() || parameters.size() > 3) return std::nullopt;
  return MatchNorm(formula, x, axes, epsilon, parameters);
}

Expr SpellRaised(Rewriter& r, const Raised& raised, Value* x) {
  std::vector<Value*> inputs = {x};
  if (!raised.parameter_shape.empty()) {
    const Ints sizes = ToInts(raised.parameter_shape);
    inputs.push_back(
        raised.scale != nullptr
            ? Reshape(r.Wrap(raised.scale), raised.parameter_shape)
            : r.Constant(Tensor::Of(x->dtype(), sizes, std::vector(Product(sizes), 1.0))));
  }
  if (raised.bias != nullptr)
    inputs.push_back(Reshape(r.Wrap(raised.bias), raised.parameter_shape));
  return Spell(r, r.options().opset, raised.op_type, inputs, raised.attributes);
}

// The one that lies furthest back comes first, as it takes the most nodes with it.
std::vector<Value*> PossibleInputs(const std::vector<const Node*>& nodes) {
  std::vector<Value*> inputs;
  for (const Node* node : nodes | std::views::reverse) {
    for (Value* x : node->operands) {
      if (x->type == nodes[0]->result()->type && x->constant() == nullptr &&
          std::ranges::count(inputs, x) == 0)
        inputs.push_back(x);
    }
  }
  return inputs;
}

struct FormulaMatch {
  Raised raised;
  Value* x;
  std::vector<const Node*> nodes;
};

// The largest formula that ends in `root` and that `is_wanted` takes.
std::optional<FormulaMatch> FindFormula(const Node& root,
                                        const std::function<bool(const Raised&)>& is_wanted) {
  if (!IsAlgebraic(root)) return std::nullopt;
  std::vector<const Node*> nodes = PrivateNodes(root);
  const auto is_telling = [](const Node* node) {
    return node->op == Op::kComposite || (Info(node->op).arity == 1 && Info(node->op).cost > 1);
  };
  if (std::ranges::none_of(nodes, is_telling)) return std::nullopt;
  for (Value* x : PossibleInputs(nodes)) {
    const NodeSet inner = NodesAfter(x, nodes);
    if (inner.size() < 2 || std::ranges::none_of(inner, is_telling) || !ReadsOneTensor(x, inner))
      continue;
    std::optional<Raised> raised = MatchFormula(root.result(), x, inner);
    if (!raised || !is_wanted(*raised)) continue;
    std::erase_if(nodes, [&](const Node* node) { return !inner.contains(node); });
    return FormulaMatch{std::move(*raised), x, std::move(nodes)};
  }
  return std::nullopt;
}

Replacement RaiseFormula(Rewriter& r) {
  const auto match = FindFormula(r.node(), [&](const Raised& raised) {
    if (r.options().opset >= raised.least_opset) return true;
    r.Decline(NeedsOpset(raised.op_type, raised.least_opset));
    return false;
  });
  if (!match) return {};
  for (const Node* part : match->nodes) r.Absorb(part->result());
  return SpellRaised(r, match->raised, match->x);
}

}  // namespace

bool EndsFusedFormula(const Node& node) {
  const auto is_fused = [](const Raised& raised) {
    return raised.op_type == "Gelu" || !raised.parameter_shape.empty();
  };
  return FindFormula(node, is_fused).has_value();
}

std::string NeedsOpset(std::string_view op_type, int opset) {
  return absl::StrCat("this is ", op_type, ", which needs ",
                      SpellOption("opset", absl::StrCat(opset)));
}

Rule RaiseFormulaRule() {
  return {"raise-formula",
          {Op::kMul, Op::kDiv, Op::kAdd, Op::kCast, Op::kComposite},
          RaiseFormula,
          Numerics::kReorders};
}

}  // namespace opf
