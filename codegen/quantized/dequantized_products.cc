#include <algorithm>
#include <cmath>

#include "codegen/conv/schedule.h"
#include "codegen/quantized/quantized.h"
#include "codegen/scalar/integer_ranges.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/infer.h"
#include "passes/rewrite/pattern.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

struct Dequantized {
  Value* integers = nullptr;  // With the zero point taken off.
  Value* scale = nullptr;
  double largest = 0;

  static std::optional<Dequantized> Of(Value* value) {
    using namespace pattern;
    Dequantized parts;
    const auto whole = [&](Value* x) {
      return IsInteger(x->dtype()) && x->shape() == value->shape() && Any(parts.integers)(x);
    };
    if (value->dtype() != DType::kF32 ||
        !Is(Op::kMul, Is(Op::kCast, whole), Any(parts.scale))(value))
      return std::nullopt;
    parts.largest = LargestInteger(parts.integers);
    return parts.largest <= kExactInFp16 ? std::optional(parts) : std::nullopt;
  }

  bool VariesOnlyAlong(int64_t axis) const {
    const int64_t own = axis - integers->type.rank() + scale->type.rank();
    return scale->type.elements() == (own >= 0 ? scale->shape()[own].constant() : 1);
  }
};

const Tensor* ConstantBehindCasts(const Value* value) {
  while (value->producer->op == Op::kReshape ||
         (value->producer->op == Op::kCast &&
          ByteWidth(value->producer->operands[0]->dtype()) == 1 && value->dtype() == DType::kI32))
    value = value->producer->operands[0];
  return value->constant();
}

// The largest sum of magnitudes in one slice along `axis`. Infinite unless they are constants.
double LargestChannelSum(Value* integers, int64_t axis) {
  const Node& node = *integers->producer;
  const bool is_centered = node.op == Op::kSub;
  const Tensor* stored = ConstantBehindCasts(is_centered ? node.operands[0] : integers);
  const Tensor* zeros = is_centered ? ConstantBehindCasts(node.operands[1]) : nullptr;
  if (stored == nullptr || stored->elements() != integers->type.elements()) return HUGE_VAL;
  if (is_centered &&
      (zeros == nullptr || !Dequantized{integers, node.operands[1]}.VariesOnlyAlong(axis)))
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

Replacement ScalesAfterProduct(Rewriter& r) {
  const Node& node = r.node();
  const bool convolves = node.op == Op::kConv;
  if (r.root()->type.elements() == 0 || r.operand(1)->type.elements() == 0 ||
      (!convolves && r.operand(1).rank() != 2))
    return {};
  const std::optional<Dequantized> x = Dequantized::Of(node.operands[0]);
  const std::optional<Dequantized> weights = x ? Dequantized::Of(node.operands[1]) : std::nullopt;
  if (!weights) return {};
  const int64_t channel_axis = convolves || node.matmul().transpose_b ? 0 : 1;
  if (x->scale->type.elements() != 1 || !weights->VariesOnlyAlong(channel_axis))
    return r.Decline("a scale varies along the sum");
  // A library's convolution would round its sums to fp16.
  if (convolves && !r.options().PicksGenerated(node.origins)) return {};
  if (x->largest * weights->largest * static_cast<double>(ReductionLength(node)) > kExactInFp32 &&
      x->largest * LargestChannelSum(weights->integers, channel_axis) > kExactInFp32)
    return r.Decline("its sums could be too large for fp32 to hold exactly");

  const auto halves = [&](const Dequantized& side) {
    return Cast(r.Wrap(side.integers), DType::kF16);
  };
  Attributes attributes = node.attributes;
  auto* matmul = std::get_if<attr::MatMul>(&attributes);
  const double alpha = matmul != nullptr ? std::exchange(matmul->alpha, 1) : 1;
  const Expr sums = r.Emit(node.op, {halves(*x), halves(*weights)}, attributes, r.root()->type);
  if (convolves && !TileOperandsOf(*sums->producer, r.options())) return {};
  Shape per_channel(convolves ? sums.rank() - 1 : 1, 1);
  per_channel[0] = weights->scale->type.elements();
  const Expr scale = Reshape(r.Wrap(weights->scale), per_channel) * Reshape(r.Wrap(x->scale), {});
  const Expr scaled = sums * (alpha == 1 ? scale : scale * alpha);
  return node.operands.size() == 3 ? scaled + r.operand(2) : scaled;
}

void RewriteQuantizedLayers(Graph& graph, PassContext& context) {
  const auto widens_bytes = [](const Node& node) {
    return node.op == Op::kCast && IsInteger(node.operands[0]->dtype()) &&
           ByteWidth(node.operands[0]->dtype()) == 1;
  };
  if (std::ranges::none_of(graph.nodes(), widens_bytes)) return;
  const int decisions = context.decisions;
  Rewrite(graph, {ScalesAfterProductRule(), IntegerConvRule()}, context);
  if (context.decisions == decisions) return;
  // Each needs what the next would remove.
  Rewrite(graph, AfterFolding({{SameScaleRule(), QuantizeByReciprocalRule()}}), context);
  KeepStepsAsHalves(graph, context);
}

}  // namespace

Rule ScalesAfterProductRule() {
  return {
      "scales-after-product", {Op::kConv, Op::kMatMul}, ScalesAfterProduct, Numerics::kReorders};
}

Pass QuantizedLayersPass() { return {"quantized-layers", RewriteQuantizedLayers}; }

}  // namespace opf
