#include "codegen/quantized/dequantized.h"

#include <algorithm>
#include <cmath>

#include "codegen/quantized/quantized.h"
#include "codegen/scalar/integer_ranges.h"
#include "passes/linear/constant_checks.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

bool VariesOnlyAlong(const Value* whole, const Value* factor, int64_t axis) {
  const int64_t own = axis - whole->type.rank() + factor->type.rank();
  return factor->type.elements() == (own >= 0 ? factor->shape()[own].constant() : 1);
}

bool IsAllZeros(const Value* value) {
  return value->constant() != nullptr && LargestMagnitude(*value->constant()) == 0;
}

// The floats that a DequantizeLinear multiplies by its scale.
std::optional<Dequantized> ScaledBy(Expr floats, Expr scale) {
  const Node& node = *floats->producer;
  if (node.operands.empty() || node.operands[0]->shape() != floats.shape()) return std::nullopt;
  const Expr source = floats.builder().Wrap(node.operands[0]);
  if (node.op == Op::kFromE4m3) return Dequantized{source, scale, true};
  if (node.op == Op::kSub && IsAllZeros(node.operands[1])) return ScaledBy(source, scale);
  if (node.op != Op::kCast || !IsInteger(source.dtype()) || LargestInteger(source) > kExactInFp16)
    return std::nullopt;
  return Dequantized{Cast(source, DType::kI32), scale};
}

std::optional<Dequantized> OfProduct(Expr product) {
  if (product.dtype() != DType::kF32) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const Expr floats = product.builder().Wrap(product->producer->operands[side]);
    if (floats.shape() != product.shape()) continue;
    if (auto parts =
            ScaledBy(floats, product.builder().Wrap(product->producer->operands[1 - side])))
      return parts;
  }
  return std::nullopt;
}

const Tensor* ConstantBehindCasts(const Value* value) {
  while (value->producer->op == Op::kReshape ||
         (value->producer->op == Op::kCast &&
          ByteWidth(value->producer->operands[0]->dtype()) == 1 && value->dtype() == DType::kI32))
    value = value->producer->operands[0];
  return value->constant();
}

// The operand that `node` only moves, converts, or pads or masks with zeros. Or null.
Value* MovedOperand(const Node& node) {
  const auto is_zero = pattern::Exactly(0);
  if (node.op == Op::kWhere) return is_zero(node.operands[2]) ? node.operands[1] : nullptr;
  const bool moves = IsView(node.op) || (node.op == Op::kPad && is_zero(node.operands[1]));
  const bool converts =
      (node.op == Op::kCast || node.op == Op::kConvert) && IsFloat(node.result()->dtype());
  return moves || converts ? node.operands[0] : nullptr;
}

}  // namespace

std::optional<Dequantized> Dequantized::Of(Expr value) {
  constexpr int kMostMoves = 8;
  Builder& builder = value.builder();
  std::vector<const Node*> moves;
  while (value->producer->op != Op::kMul) {
    Value* const moved = MovedOperand(*value->producer);
    if (moved == nullptr || moves.size() == kMostMoves) return std::nullopt;
    moves.insert(moves.begin(), value->producer);
    value = builder.Wrap(moved);
  }
  std::optional<Dequantized> parts = OfProduct(value);
  if (!parts) return std::nullopt;
  auto& [steps, scale, is_e4m3] = *parts;
  if (scale->type.elements() == 1) scale = Reshape(scale, {});
  for (const Node* move : moves) {
    if (move->op == Op::kCast || move->op == Op::kConvert) continue;
    if (scale.rank() > 0) {
      if (move->op != Op::kTranspose) return std::nullopt;
      Shape shape = scale.shape();
      shape.insert(shape.begin(), steps.rank() - scale.rank(), 1);
      scale = Transpose(Reshape(scale, shape), move->transpose().order);
    }
    std::vector<Value*> operands = move->operands;
    if (!IsView(move->op)) operands.back() = steps.Literal(0);
    operands[move->op == Op::kWhere ? 1 : 0] = steps;
    steps = builder.Emit(move->op, std::move(operands), move->attributes,
                         {steps.dtype(), move->result()->shape()});
  }
  return parts;
}

bool Dequantized::VariesOnlyAlong(int64_t axis) const {
  return opf::VariesOnlyAlong(steps, scale, axis);
}

Expr Dequantized::As(DType dtype) const {
  return Convert(is_e4m3 ? Apply(Op::kFromE4m3, steps) : Cast(steps, DType::kF32), dtype);
}

double LargestChannelSum(Value* integers, int64_t axis) {
  const Node& node = *integers->producer;
  const bool is_centered = node.op == Op::kSub;
  const Tensor* stored = ConstantBehindCasts(is_centered ? node.operands[0] : integers);
  const Tensor* zeros = is_centered ? ConstantBehindCasts(node.operands[1]) : nullptr;
  if (stored == nullptr || stored->elements() != integers->type.elements()) return HUGE_VAL;
  if (is_centered && (zeros == nullptr || !VariesOnlyAlong(integers, node.operands[1], axis)))
    return HUGE_VAL;
  const Ints sizes = integers->type.sizes();
  const int64_t run = Product(std::span(sizes).subspan(axis + 1));
  const Ints values = stored->ToVector<int64_t>();
  const Ints zero = is_centered ? zeros->ToVector<int64_t>() : Ints{0};
  Ints sums(sizes[axis]);
  for (int64_t first = 0; first < std::ssize(values); first += run) {
    const int64_t channel = first / run % sizes[axis];
    const int64_t own_zero = zero[zero.size() == 1 ? 0 : channel];
    for (const int64_t value : std::span(values).subspan(first, run))
      sums[channel] += std::abs(value - own_zero);
  }
  return static_cast<double>(std::ranges::max(sums));
}

}  // namespace opf
