#include "ir/sizes/shape_folding.h"

#include <algorithm>

#include "ir/eval/evaluator.h"

namespace opf {
namespace {

// Slice bounds such as INT64_MAX would overflow in a polynomial.
bool IsModest(const Dim& dim) {
  constexpr int64_t kLimit = int64_t{1} << 31;
  return dim.offset() > -kLimit && dim.offset() < kLimit;
}

std::optional<Dim> FoldPair(Op op, const Dim& a, const Dim& b) {
  if (!IsModest(a) || !IsModest(b)) return std::nullopt;
  const bool divides = b.IsNonNegative() && b != 0;
  switch (op) {
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return a * b;
    case Op::kMin: return Min(a, b);
    case Op::kMax: return Max(a, b);
    case Op::kDiv:
      // ONNX's integer Div truncates, which is the floor unless a negative number leaves a rest.
      if (!divides || (!a.IsNonNegative() && FloorDiv(a, b) * b != a)) return std::nullopt;
      return FloorDiv(a, b);
    case Op::kMod: return divides ? std::optional(a - FloorDiv(a, b) * b) : std::nullopt;
    case Op::kEqual:
      if (a == b) return 1;
      if ((a - b - 1).IsNonNegative() || (b - a - 1).IsNonNegative()) return 0;
      return std::nullopt;
    default: return std::nullopt;
  }
}

// Numbers the symbolic elements, so that the evaluator can move the numbers in their place.
class Labels {
 public:
  std::optional<Tensor> Label(const Value* value) {
    const std::optional<Shape> dims = KnownDims(value);
    if (!dims) return std::nullopt;
    const int64_t first = std::ssize(dims_);
    dims_.insert(dims_.end(), dims->begin(), dims->end());
    return Tensor::Of(DType::kI64, value->type.sizes(), Range(first, std::ssize(dims_)));
  }

  Shape Resolve(const Tensor& labels) const {
    Shape dims;
    for (const int64_t label : labels.ToVector<int64_t>()) dims.push_back(dims_[label]);
    return dims;
  }

 private:
  Shape dims_;
};

std::optional<Expr> FoldMovement(Builder& builder, Op op, const std::vector<Value*>& operands,
                                 const Attributes& attributes, const Type& type) {
  Labels labels;
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool selects = (op == Op::kWhere && i == 0) || (op == Op::kTake && i > 0);
    if (selects && operands[i]->constant() == nullptr) return std::nullopt;
    const auto tensor = selects ? *operands[i]->constant() : labels.Label(operands[i]);
    if (!tensor) return std::nullopt;
    tensors.push_back(*tensor);
  }
  return builder.Dims(labels.Resolve(EvaluatePrimitive(op, attributes, tensors, type)),
                      type.sizes());
}

std::optional<Expr> FoldBinary(Builder& builder, Op op, const std::vector<Value*>& operands,
                               const Type& type) {
  Labels labels;
  std::vector<Shape> sides;
  for (const Value* operand : operands) {
    const std::optional<Tensor> tensor = labels.Label(operand);
    if (!tensor) return std::nullopt;
    sides.push_back(labels.Resolve(BroadcastTo(*tensor, type.sizes())));
  }
  Shape values;
  for (size_t i = 0; i < sides[0].size(); ++i) {
    const std::optional<Dim> value = FoldPair(op, sides[0][i], sides[1][i]);
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return Cast(builder.Dims(values, type.sizes()), type.dtype);
}

}  // namespace

std::optional<Expr> FoldShapeArithmetic(Builder& builder, Op op,
                                        const std::vector<Value*>& operands,
                                        const Attributes& attributes, const Type& type) {
  const auto is_symbolic = [](const Value* value) { return value->producer->op == Op::kDims; };
  if (std::ranges::none_of(operands, is_symbolic)) return std::nullopt;
  if (IsView(op) || Info(op).kind == OpKind::kMovement || op == Op::kWhere) {
    if (type.dtype != DType::kI64) return std::nullopt;
    return FoldMovement(builder, op, operands, attributes, type);
  }
  if (Info(op).arity == 2) return FoldBinary(builder, op, operands, type);
  if (!IsReduce(op) || type.elements() != 1) return std::nullopt;
  const Shape& terms = operands[0]->producer->dims().values;
  std::optional<Dim> total = terms[0];
  for (size_t i = 1; total && i < terms.size(); ++i)
    total = FoldPair(Combiner(op), *total, terms[i]);
  return total ? std::optional(builder.Dims({*total}, type.sizes())) : std::nullopt;
}

}  // namespace opf
