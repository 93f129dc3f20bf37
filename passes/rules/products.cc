#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "ir/eval/evaluator.h"
#include "passes/library_product.h"
#include "passes/pattern.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

using namespace pattern;

// In a file, only Gemm has alpha and an addend, and it takes two float matrices.
bool TakesEpilogue(const Value* product, const PassOptions& options) {
  return IsFloat(product->dtype()) && (!options.portable || product->type.rank() == 2);
}

Value* AddendOf(const Value* product) {
  const std::vector<Value*>& operands = product->producer->operands;
  return operands.size() == 3 ? operands[2] : nullptr;
}

Expr WithEpilogue(Rewriter& r, const Value* product, double alpha, Value* addend) {
  const Node& matmul = *product->producer;
  std::vector<Value*> operands = {matmul.operands[0], matmul.operands[1]};
  if (addend != nullptr) operands.push_back(addend);
  Attributes attributes = matmul.attributes;
  attributes.alpha = alpha;
  return r.Emit(Op::kMatMul, std::move(operands), std::move(attributes), product->type);
}

// a op b in fp64.
Tensor Combine(Op op, const Tensor& a, const Tensor& b) {
  const Type type{DType::kF64, Broadcast(ToShape(a.sizes()), ToShape(b.sizes()))};
  return EvaluatePrimitive(op, {}, {a.As(DType::kF64), b.As(DType::kF64)}, type);
}

// Infinite if an element is NaN.
double LargestMagnitude(const Tensor& tensor) {
  double largest = 0;
  for (const double value : tensor.ToVector<double>()) {
    largest = std::isnan(value) ? HUGE_VAL : std::max(largest, std::abs(value));
  }
  return largest;
}

// Matches `operand` times a constant, or divided by one.
template <class Pattern>
bool MatchScaling(Value* root, Pattern operand, Value*& constant) {
  return Is(Op::kMul, operand, Const(constant))(root) ||
         Is(Op::kDiv, operand, Const(constant))(root);
}

// The product with the root's scaling folded into alpha and the addend.
Replacement FoldScale(Rewriter& r, Value* product, const Value* constant) {
  const Op op = r.node().op;
  const DType dtype = product->dtype();
  if (product->users.size() > 1) return r.Decline("the unscaled product is read elsewhere too");
  if (product->type != r.root()->type) return r.Decline("the scale changes the result's shape");
  const auto number = constant->constant()->At<double>(0);
  const double before = product->producer->attributes.alpha;
  const double alpha = op == Op::kDiv ? before / number : before * number;
  const auto stored = static_cast<float>(alpha);
  if (!std::isnormal(stored) || (dtype == DType::kF64 && stored != alpha)) {
    return r.Decline(absl::StrCat("alpha, a normal fp32 number, cannot be ", alpha));
  }
  Value* addend = AddendOf(product);
  if (addend == nullptr) return WithEpilogue(r, product, alpha, nullptr);
  if (addend->constant() == nullptr) return r.Decline("the bias is not a constant");
  const Tensor scaled =
      Combine(op, *addend->constant(), constant->constant()->Reshaped({})).As(dtype);
  const double largest = LargestMagnitude(scaled);
  const double smallest_normal = SmallestNormal(dtype);
  if (std::isinf(largest)) return r.Decline("the scaled bias would not be finite");
  if (largest < smallest_normal && LargestMagnitude(*addend->constant()) >= smallest_normal) {
    return r.Decline("the scaled bias would be subnormal");
  }
  return WithEpilogue(r, product, alpha, r.Constant(scaled));
}

// (a @ b + bias) * c = c * (a @ b) + bias * c
Replacement ScaleIntoProduct(Rewriter& r) {
  Value* product = nullptr;
  Value* scale = nullptr;
  if (!MatchScaling(r.root(), From(Op::kMatMul, product), scale) ||
      !TakesEpilogue(product, r.options()) || scale->type.elements() != 1) {
    return {};
  }
  // It will join its siblings, and attention will take the scale.
  const auto is_op = [](Op op) { return [op](const Node* node) { return node->op == op; }; };
  if (!r.options().portable && std::ranges::all_of(r.root()->users, is_op(Op::kReshape)) &&
      std::ranges::count_if(product->producer->operands[0]->users, is_op(Op::kMatMul)) > 1) {
    return {};
  }
  r.Absorb(product);
  return FoldScale(r, product, scale);
}

// relu(product) * c = relu(product * c), for c > 0
Replacement ScaleThroughRelu(Rewriter& r) {
  Value* relu = nullptr;
  Value* product = nullptr;
  Value* scale = nullptr;
  if (!MatchScaling(r.root(), Named(relu, Is(Op::kRelu, From(Op::kMatMul, product))), scale) ||
      !TakesEpilogue(product, r.options())) {
    return {};
  }
  r.Absorb(product);
  r.Absorb(relu);
  if (scale->type.elements() != 1) return r.Decline("the scale is not one number");
  if (const auto number = scale->constant()->At<double>(0); !(number > 0)) {
    return r.Decline(
        absl::StrCat("only a positive scale commutes with ReLU, and this is ", number));
  }
  if (relu->users.size() > 1) return r.Decline("the unscaled ReLU is read elsewhere too");
  const Replacement scaled = FoldScale(r, product, scale);
  return scaled.empty() ? scaled : Apply(Op::kRelu, r.Wrap(scaled[0]));
}

// A full matrix is worth adding in the library only if no kernel would have to store it first.
bool IsWorthAdding(const Value* addend, const Value* product) {
  const Op source = addend->producer->op;
  const bool stored = source == Op::kInput || source == Op::kConstant || source == Op::kMatMul;
  return IsBias(addend->shape(), product->shape()) || (stored && addend->type == product->type);
}

// (a @ b + bias) + c = a @ b + (bias + c)
Replacement AddIntoProduct(Rewriter& r) {
  Value* product = nullptr;
  Value* term = nullptr;
  const Op op = r.node().op;
  if (!Is(op, From(Op::kMatMul, product), Any(term))(r.root()) || product->users.size() > 1 ||
      !TakesEpilogue(product, r.options()) || !BroadcastsTo(term->shape(), product->shape())) {
    return {};
  }
  r.Absorb(product);
  const double alpha = product->producer->attributes.alpha;
  const Value* addend = AddendOf(product);
  if (addend == nullptr && op == Op::kAdd) {
    return IsWorthAdding(term, product) ? WithEpilogue(r, product, alpha, term) : Replacement();
  }
  const auto is_constant_bias = [&](const Value* value) {
    return value->constant() != nullptr && IsBias(value->shape(), product->shape());
  };
  if (!is_constant_bias(term) || (addend != nullptr && !is_constant_bias(addend))) return {};
  const Tensor first = addend != nullptr ? *addend->constant() : Tensor::Scalar(DType::kF64, 0);
  const Tensor sum = Combine(op, first, *term->constant()).As(product->dtype());
  if (std::isinf(LargestMagnitude(sum))) return r.Decline("the merged bias would not be finite");
  return WithEpilogue(r, product, alpha, r.Constant(sum));
}

Replacement TransposeIntoProduct(Rewriter& r) {
  if (r.root().rank() != 2 || !IsFloat(r.root().dtype())) return {};
  std::vector<Value*> operands = r.node().operands;
  Attributes attributes = r.node().attributes;
  for (const int side : {0, 1}) {
    Value* x = nullptr;
    if (!Is(Op::kTranspose, Any(x))(operands[side]) ||
        operands[side]->producer->attributes.axes != Ints{1, 0}) {
      continue;
    }
    r.Absorb(std::exchange(operands[side], x));
    bool& transposed = side == 0 ? attributes.transpose_a : attributes.transpose_b;
    transposed = !transposed;
    return r.Emit(Op::kMatMul, std::move(operands), std::move(attributes), r.root()->type);
  }
  return {};
}

}  // namespace

std::vector<Rule> ProductRules() {
  return {
      {"transpose-into-product", {Op::kMatMul}, TransposeIntoProduct},
      {"add-into-product", {Op::kAdd, Op::kSub}, AddIntoProduct, Numerics::kReorders},
      {"scale-into-product", {Op::kMul, Op::kDiv}, ScaleIntoProduct, Numerics::kReorders},
      {"scale-through-relu", {Op::kMul, Op::kDiv}, ScaleThroughRelu, Numerics::kReorders},
  };
}

}  // namespace opf
