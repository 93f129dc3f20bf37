#include "codegen/conv/lowering.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codegen/conv/schedule.h"
#include "codegen/depthwise/schedule.h"
#include "codegen/matmul/conv_parts.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/im2col.h"
#include "codegen/matmul/split_fp32.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// How many instructions add to a sum from a large term on, on average. The tiling is still open, so
// this lies between a sum that holds one block of channels and one that holds all.
double MeanTruncations(const PatchLayout& layout) {
  constexpr double kMostChained = kMostChainedMatMuls;
  const double per_term =
      static_cast<double>(layout.block_slices()) / static_cast<double>(3 * layout.slices.size());
  const double of_all = per_term * static_cast<double>(3 * layout.blocks - 2);
  return (std::min(per_term, kMostChained) + std::min(of_all, kMostChained) + 2) / 4;
}

// Tensor cores read the high part of a weight as it is stored.
Expr LowParts(Expr weights, const PatchLayout& layout) {
  const Expr rest = weights - AsTf32(weights, Op::kFloor);
  return AsTf32(AgainstTruncation(rest, weights, MeanTruncations(layout)), Op::kRound);
}

// [input channels * taps, groups * output channels]
Expr TapsByFilters(Expr weights, const PatchLayout& layout, bool transposed) {
  const int64_t in = layout.input_channels;
  const int64_t out = layout.output_channels;
  const Expr grouped =
      Reshape(weights, {layout.groups, transposed ? in : out, transposed ? out : in, layout.taps});
  return Reshape(Transpose(grouped, transposed ? Ints{1, 3, 0, 2} : Ints{2, 3, 0, 1}),
                 {in * layout.taps, layout.groups * out});
}

// In front of a change of layout, where the kernel that computes the image can do it.
Expr ConvertImage(Expr image, DType dtype) {
  const Node& view = *image->producer;
  if (view.op != Op::kTranspose || image.dtype() == dtype) return Convert(image, dtype);
  return Transpose(Convert(image.builder().Wrap(view.operands[0]), dtype), view.transpose().order);
}

Replacement ConvAsTiles(Rewriter& r) {
  const Node& conv = r.node();
  const std::optional<DType> dtype =
      IsPackedConv(conv) ? std::nullopt : TileOperandsOf(conv, r.options());
  if (!dtype) return {};
  const PatchLayout layout = PatchLayout::Of(ConvShape::Of(conv), *dtype, r.options());
  const Expr weights = Convert(r.operand(1), *dtype);
  const Expr matrix = TapsByFilters(weights, layout, conv.op == Op::kConvTranspose);
  std::vector<Expr> parts = {matrix};
  std::optional<Expr> range;
  if (layout.is_split) {
    // Along its rows, a kernel reads the weights as they lie.
    const Tf32Weights split = EnlargeForTf32(Transpose(matrix, {1, 0}), 1);
    const Expr enlarged = Transpose(split.enlarged, {1, 0});
    parts = {enlarged, LowParts(enlarged, layout)};
    range = split.range;
  } else if (*dtype == DType::kF32) {
    parts = {AsTf32(matrix, Op::kRound)};
  }
  const Ints order = layout.PackingOrder(std::ssize(parts));
  const Expr columns = Take(Pad(Concat(parts, 0), {0, 0}, {1, 0}, matrix.Literal(0)),
                            {r.Constant(Tensor::Of(DType::kI64, {std::ssize(order)}, order))});
  std::vector<Value*> operands = {ConvertImage(r.operand(0), *dtype), weights,
                                  Transpose(columns, {1, 0})};
  if (range) operands.push_back(*range);
  return Convert(r.Emit(conv.op, operands, conv.attributes, r.root()->type), r.root().dtype());
}

// Windows that do not overlap, and are too large for the convolution's kernel, are copied into
// rows.
Replacement PatchesAsMatMul(Rewriter& r) {
  const ConvShape conv = ConvShape::Of(r.node());
  const int64_t rank = std::ssize(conv.kernel);
  if (!r.options().PicksGenerated(r.node().origins) || conv.groups != 1 || conv.flops() == 0 ||
      conv.strides != conv.kernel || conv.pads != Ints(rank, 0) || Product(conv.dilations) != 1 ||
      Widened(r.root().dtype()) != DType::kF32 || r.options().strict || IsPackedConv(r.node()) ||
      TileOperandsOf(r.node(), r.options())) {
    return {};
  }
  std::vector<WindowAxis> axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (conv.narrow[axis] * conv.kernel[axis] > conv.wide[axis]) return {};
    axes.push_back({axis + 2, conv.narrow[axis], conv.kernel[axis], conv.strides[axis], 1});
  }
  const int64_t k = conv.wide_channels * Product(conv.kernel);
  const Expr patches =
      Reshape(Transpose(Window(r.operand(0), axes), ToLast(2 + rank, 2 + 2 * rank)),
              {conv.batch, Product(conv.narrow), k});
  const Expr sums = r.Emit(Op::kMatMul, {patches, Reshape(r.operand(1), {conv.narrow_channels, k})},
                           attr::MatMul{.transpose_b = true}, {r.root().dtype()});
  return Reshape(Transpose(sums, {0, 2, 1}), r.root().shape());
}

// As a norm and an activation of joined channels are. A gather does that as it reads the parts,
// where a GEMM needs a kernel in front.
bool IsCheapWorkOnParts(const Value* image) {
  const Value* value = BeforeViews(image);
  if (image->users.size() != 1 || value->producer->op == Op::kConcat) return false;
  while (IsElementwise(value->producer->op) && Info(value->producer->op).cost == 1)
    value = BeforeViews(value->producer->operands[0]);
  return value->producer->op == Op::kConcat && value->type.elements() == image->type.elements() &&
         IsGatheredInParts(value);
}

// The two kernels differ only where rows of channels are short or no whole vectors, or where a
// gather saves a kernel.
bool IsPointwiseFasterAsConv(const Node& conv, const PassOptions& options) {
  // The gather's own arithmetic is not in its prediction.
  constexpr double kSavedShare = 0.5;
  const ConvShape shape = ConvShape::Of(conv);
  const DType dtype = options.Narrowed(conv.operands[0]->dtype());
  const Value* image = conv.operands[0];
  const bool saves_kernel = IsCheapWorkOnParts(image);
  const int64_t common = std::gcd(shape.wide_channels, shape.narrow_channels);
  if (!IsHalf(dtype) || (!saves_kernel && common * ByteWidth(dtype) % kTileAlignment == 0 &&
                         shape.wide_channels * ByteWidth(dtype) >= kStepBytes))
    return false;
  const double copy_us =
      saves_kernel ? kSavedShare * options.device.StreamingUs(2 * image->type.bytes()) : 0;
  const std::optional<double> conv_us = ChannelsLastConvUs(conv, options);
  const GemmProblem gemm = GemmProblem::Bare(GemmForm::k16Bit, 1, shape.batch * Product(shape.wide),
                                             shape.narrow_channels, shape.wide_channels);
  return conv_us && *conv_us < PredictGemmUs(gemm, options) + copy_us;
}

}  // namespace

Rule PackConvRule() { return {"conv-as-tiles", {Op::kConv, Op::kConvTranspose}, ConvAsTiles}; }

Rule PatchesAsMatMulRule() { return {"patches-as-product", {Op::kConv}, PatchesAsMatMul}; }

ConvAsMatMul ChooseMatMulForConv(const Node& conv, const PassOptions& options) {
  const ConvShape shape = ConvShape::Of(conv);
  if (shape.transposed || shape.groups > 1) {
    constexpr int64_t kLeastChannels = 16;
    if (!options.uses_wgmma() || !options.PicksGenerated(conv.origins) ||
        shape.input_channels() < kLeastChannels || LeadsToReduction(conv))
      return nullptr;
    return ConvAsParts(conv, ChannelsLastConvUs(conv, options), options);
  }
  if (!IsPointwise(shape)) {
    if (!SuitsWindowMatrix(conv, options)) return nullptr;
    return [&conv, &options](Expr image) { return MultiplyWindows(conv, image, options); };
  }
  if (!FeedsDepthwise(conv, options) && !ProjectsDepthwise(conv, options) &&
      IsPointwiseFasterAsConv(conv, options))
    return nullptr;
  return [&conv](Expr image) {
    const Expr weights = image.builder().Wrap(conv.operands[1]);
    return image.builder().Emit(Op::kMatMul,
                                {image, Reshape(weights, {weights.dim(0), weights.dim(1)})},
                                attr::MatMul{.transpose_b = true}, {conv.result()->dtype()});
  };
}

}  // namespace opf
