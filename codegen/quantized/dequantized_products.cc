#include <algorithm>

#include "codegen/conv/schedule.h"
#include "codegen/quantized/byte_products.h"
#include "codegen/quantized/dequantized.h"
#include "codegen/quantized/quantized.h"
#include "codegen/scalar/integer_ranges.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/convolution.h"
#include "passes/rewrite/merge_duplicates.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

// fp16 holds every 8-bit number, and tensor cores truncate no sum that fp32 holds exactly.
std::optional<Expr> MultiplyAsFloats(Rewriter& r, const Dequantized& x,
                                     const Dequantized& weights) {
  const Node& node = r.node();
  const bool is_depthwise = IsShortDepthwise(node);
  // A library's convolution would round its sums to fp16.
  if (IsConv(node.op) && !is_depthwise && !r.options().PicksGenerated(node.origins))
    return std::nullopt;
  const DType dtype = is_depthwise ? DType::kF32 : DType::kF16;
  Attributes attributes = node.attributes;
  if (auto* matmul = std::get_if<attr::MatMul>(&attributes)) matmul->alpha = 1;
  const Expr sums = r.Emit(node.op, {x.As(dtype), weights.As(dtype)}, attributes,
                           {DType::kF32, r.root().shape()});
  if (IsConv(node.op) && !is_depthwise && !TileOperandsOf(*sums->producer, r.options()))
    return std::nullopt;
  return sums;
}

// In fp32, by the fastest way that is exact for integers.
std::optional<Expr> MultiplySteps(Rewriter& r, const Dequantized& x, const Dequantized& weights,
                                  int64_t channel_axis) {
  if (x.is_e4m3 || weights.is_e4m3) {
    const std::optional<Expr> sums =
        x.is_e4m3 && weights.is_e4m3 ? MultiplyAsE4m3(r.node(), x.steps, weights.steps, r.options())
                                     : std::nullopt;
    return sums ? sums : MultiplyAsFloats(r, x, weights);
  }
  const double largest = LargestInteger(x.steps);
  const double most_sum =
      largest * LargestInteger(weights.steps) * static_cast<double>(ReductionLength(r.node()));
  if (most_sum < 0x1p31) {
    if (const auto sums = MultiplyAsBytes(r.node(), x.steps, weights.steps, r.options()))
      return Cast(*sums, DType::kF32);
  }
  if (most_sum <= kExactInFp32 ||
      largest * LargestChannelSum(weights.steps, channel_axis) <= kExactInFp32)
    return MultiplyAsFloats(r, x, weights);
  r.Decline("its sums could be too large for fp32 to hold exactly");
  return std::nullopt;
}

Replacement ScalesAfterProduct(Rewriter& r) {
  const Node& node = r.node();
  const bool convolves = node.op == Op::kConv;
  if (r.root()->type.elements() == 0 || r.operand(1)->type.elements() == 0 ||
      Widened(r.root().dtype()) != DType::kF32)
    return {};
  // Any other product of two activations may be part of an attention kernel.
  if (!convolves && r.operand(1).rank() != 2 && !LeadsToQuantizer(r.root())) return {};
  const std::optional<Dequantized> x = Dequantized::Of(r.operand(0));
  const std::optional<Dequantized> weights = x ? Dequantized::Of(r.operand(1)) : std::nullopt;
  if (!weights) return {};
  const int64_t channel_axis =
      convolves ? 0 : r.operand(1).Axis(node.matmul().transpose_b ? -2 : -1);
  if (x->scale.rank() != 0 || !weights->VariesOnlyAlong(channel_axis))
    return r.Decline("a scale varies along the sum");
  const std::optional<Expr> sums = MultiplySteps(r, *x, *weights, channel_axis);
  if (!sums) return {};
  Shape per_channel(convolves ? sums->rank() - 1 : 1, 1);
  per_channel[0] = weights->scale->type.elements();
  Expr scale = Reshape(weights->scale, per_channel) * x->scale;
  if (!convolves && node.matmul().alpha != 1) scale = scale * node.matmul().alpha;
  Expr result = *sums * scale;
  if (node.operands.size() == 3) result = result + Convert(r.operand(2), DType::kF32);
  return Convert(result, r.root().dtype());
}

void RewriteQuantizedLayers(Graph& graph, PassContext& context) {
  const auto widens_bytes = [](const Node& node) {
    return node.op == Op::kFromE4m3 || (node.op == Op::kCast && IsByte(node.operands[0]->dtype()));
  };
  if (std::ranges::none_of(graph.nodes(), widens_bytes)) return;
  FinishRangesInQuantizers(graph, context);
  const int decisions = context.decisions;
  Rewrite(graph, {ScalesAfterProductRule(), IntegerConvRule()}, context);
  if (context.decisions == decisions) return;
  // Each needs what the next would remove.
  Rewrite(graph, AfterFolding({{QuantizeUnroundedRule(), SameScaleRule()}}), context);
  Rewrite(graph, {QuantizeByReciprocalRule(), QuantizeOnceRule()}, context);
  MergeDuplicates(graph, context);
  ShareCenteredBytes(graph);
}

}  // namespace

Rule ScalesAfterProductRule() {
  return {
      "scales-after-product", {Op::kConv, Op::kMatMul}, ScalesAfterProduct, Numerics::kReorders};
}

Pass QuantizedLayersPass() { return {"quantized-layers", RewriteQuantizedLayers}; }

}  // namespace opf
