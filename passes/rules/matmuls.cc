#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/infer.h"
#include "passes/linear/constant_checks.h"
#include "passes/rewrite/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

// In a file, only Gemm has alpha and an addend, and it takes two float matrices.
bool TakesEpilogue(const Value* matmul, const PassOptions& options) {
  return IsFloat(matmul->producer->operands[0]->dtype()) &&
         (!options.portable || matmul->type.rank() == 2);
}

Value* AddendOf(const Value* matmul) {
  const std::vector<Value*>& operands = matmul->producer->operands;
  return operands.size() == 3 ? operands[2] : nullptr;
}

Expr WithEpilogue(Rewriter& r, const Value* matmul, double alpha, Value* addend) {
  const Node& node = *matmul->producer;
  std::vector<Value*> operands = {node.operands[0], node.operands[1]};
  if (addend != nullptr) operands.push_back(addend);
  attr::MatMul attributes = node.matmul();
  attributes.alpha = alpha;
  return r.Emit(Op::kMatMul, std::move(operands), attributes, matmul->type);
}

// a op b in fp64.
Tensor Combine(Op op, const Tensor& a, const Tensor& b) {
  const Type type{DType::kF64, Broadcast(ToShape(a.sizes()), ToShape(b.sizes()))};
  return EvaluatePrimitive(op, {}, {a.As(DType::kF64), b.As(DType::kF64)}, type);
}

// Matches `operand` times a constant, or divided by one.
template <class Pattern>
bool MatchScaling(Value* root, Pattern operand, Value*& constant) {
  return Is(Op::kMul, operand, Const(constant))(root) ||
         Is(Op::kDiv, operand, Const(constant))(root);
}

// The matmul with the root's scaling folded into alpha and the addend.
Replacement FoldScale(Rewriter& r, Value* matmul, const Value* constant) {
  const Op op = r.node().op;
  const DType dtype = matmul->dtype();
  if (matmul->users.size() > 1) return r.Decline("the unscaled matmul is read elsewhere too");
  if (matmul->type != r.root()->type) return r.Decline("the scale changes the result's shape");
  const auto number = constant->constant()->At<double>(0);
  const double before = matmul->producer->matmul().alpha;
  const double alpha = op == Op::kDiv ? before / number : before * number;
  const auto stored = static_cast<float>(alpha);
  if (!std::isnormal(stored) || (dtype == DType::kF64 && stored != alpha)) {
    return r.Decline(absl::StrCat("alpha, a normal fp32 number, cannot be ", alpha));
  }
  Value* addend = AddendOf(matmul);
  if (addend == nullptr) return WithEpilogue(r, matmul, alpha, nullptr);
  if (addend->constant() == nullptr) return r.Decline("the bias is not a constant");
  const Tensor scaled =
      Combine(op, *addend->constant(), constant->constant()->Reshaped({})).As(dtype);
  const double largest = LargestMagnitude(scaled);
  const double smallest_normal = SmallestNormal(dtype);
  if (std::isinf(largest)) return r.Decline("the scaled bias would not be finite");
  if (largest < smallest_normal && LargestMagnitude(*addend->constant()) >= smallest_normal) {
    return r.Decline("the scaled bias would be subnormal");
  }
  if (IsLargeBias(LargestMagnitude(*addend->constant()), alpha / before))
    return r.Decline(std::string(kBiasWouldCancel));
  return WithEpilogue(r, matmul, alpha, r.Constant(scaled));
}

// (a @ b + bias) * c = c * (a @ b) + bias * c
Replacement ScaleIntoMatMul(Rewriter& r) {
  Value* matmul = nullptr;
  Value* scale = nullptr;
  if (!MatchScaling(r.root(), From(Op::kMatMul, matmul), scale) ||
      !TakesEpilogue(matmul, r.options()) || scale->type.elements() != 1) {
    return {};
  }
  // It will join its siblings, and attention will take the scale.
  const auto is_op = [](Op op) { return [op](const Node* node) { return node->op == op; }; };
  if (!r.options().portable && std::ranges::all_of(r.root()->users, is_op(Op::kReshape)) &&
      std::ranges::count_if(matmul->producer->operands[0]->users, is_op(Op::kMatMul)) > 1) {
    return {};
  }
  r.Absorb(matmul);
  return FoldScale(r, matmul, scale);
}

// relu(matmul) * c = relu(matmul * c), for c > 0
Replacement ScaleThroughRelu(Rewriter& r) {
  Value* relu = nullptr;
  Value* matmul = nullptr;
  Value* scale = nullptr;
  if (!MatchScaling(r.root(), Named(relu, Is(Op::kRelu, From(Op::kMatMul, matmul))), scale) ||
      !TakesEpilogue(matmul, r.options())) {
    return {};
  }
  r.Absorb(matmul);
  r.Absorb(relu);
  if (scale->type.elements() != 1) return r.Decline("the scale is not one number");
  if (const auto number = scale->constant()->At<double>(0); !(number > 0)) {
    return r.Decline(
        absl::StrCat("only a positive scale commutes with ReLU, and this is ", number));
  }
  if (relu->users.size() > 1) return r.Decline("the unscaled ReLU is read elsewhere too");
  const Replacement scaled = FoldScale(r, matmul, scale);
  return scaled.empty() ? scaled : Apply(Op::kRelu, r.Wrap(scaled[0]));
}

// A full matrix is worth adding in the library only if no kernel would have to store it first.
bool IsWorthAdding(const Value* addend, const Value* matmul) {
  const Op source = addend->producer->op;
  const bool stored = source == Op::kInput || source == Op::kConstant || source == Op::kMatMul;
  return IsBias(addend->shape(), matmul->shape()) || (stored && addend->type == matmul->type);
}

// (a @ b + bias) + c = a @ b + (bias + c)
Replacement AddIntoMatMul(Rewriter& r) {
  Value* matmul = nullptr;
  Value* term = nullptr;
  const Op op = r.node().op;
  if (!Is(op, From(Op::kMatMul, matmul), Any(term))(r.root()) || matmul->users.size() > 1 ||
      !TakesEpilogue(matmul, r.options()) || !BroadcastsTo(term->shape(), matmul->shape())) {
    return {};
  }
  r.Absorb(matmul);
  const double alpha = matmul->producer->matmul().alpha;
  const Value* addend = AddendOf(matmul);
  if (addend == nullptr && op == Op::kAdd) {
    return IsWorthAdding(term, matmul) ? WithEpilogue(r, matmul, alpha, term) : Replacement();
  }
  const auto is_constant_bias = [&](const Value* value) {
    return value->constant() != nullptr && IsBias(value->shape(), matmul->shape());
  };
  if (!is_constant_bias(term) || (addend != nullptr && !is_constant_bias(addend))) return {};
  const Tensor first = addend != nullptr ? *addend->constant() : Tensor::Scalar(DType::kF64, 0);
  const Tensor sum = Combine(op, first, *term->constant()).As(matmul->dtype());
  if (std::isinf(LargestMagnitude(sum))) return r.Decline("the merged bias would not be finite");
  if (IsLargeBias(LargestMagnitude(first), 1)) return r.Decline(std::string(kBiasWouldCancel));
  return WithEpilogue(r, matmul, alpha, r.Constant(sum));
}

Replacement TransposeIntoMatMul(Rewriter& r) {
  if (r.root().rank() != 2 || !IsFloat(r.operand(0).dtype())) return {};
  std::vector<Value*> operands = r.node().operands;
  attr::MatMul attributes = r.node().matmul();
  for (const int side : {0, 1}) {
    Value* x = nullptr;
    if (!Is(Op::kTranspose, Any(x))(operands[side]) ||
        operands[side]->producer->transpose().order != Ints{1, 0}) {
      continue;
    }
    r.Absorb(std::exchange(operands[side], x));
    bool& transposed = side == 0 ? attributes.transpose_a : attributes.transpose_b;
    transposed = !transposed;
    return r.Emit(Op::kMatMul, std::move(operands), attributes, r.root()->type);
  }
  return {};
}

}  // namespace

std::vector<Rule> MatMulRules() {
  return {
      {"transpose-into-product", {Op::kMatMul}, TransposeIntoMatMul},
      {"add-into-product", {Op::kAdd, Op::kSub}, AddIntoMatMul, Numerics::kReorders},
      {"scale-into-product", {Op::kMul, Op::kDiv}, ScaleIntoMatMul, Numerics::kReorders},
      {"scale-through-relu", {Op::kMul, Op::kDiv}, ScaleThroughRelu, Numerics::kReorders},
  };
}

}  // namespace opf
