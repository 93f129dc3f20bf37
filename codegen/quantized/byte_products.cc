#include "codegen/quantized/byte_products.h"

#include <algorithm>

#include "codegen/library/cublaslt.h"
#include "codegen/matmul/choice.h"
#include "codegen/matmul/im2col.h"
#include "codegen/quantized/folded_pixels.h"
#include "codegen/scalar/integer_ranges.h"
#include "ir/sizes/index_map.h"
#include "passes/layout/channels_last.h"

namespace opf {
namespace {

// The integers are `bytes` less `zero`.
struct ByteOperand {
  Expr bytes;
  std::optional<Expr> zero;

  // `depth` are the axes that are summed over, along which the zero point must not vary.
  static std::optional<ByteOperand> Of(Expr integers, const Ints& depth, bool may_be_unsigned) {
    const Node& difference = *integers->producer;
    Builder& builder = integers.builder();
    const bool is_centered =
        difference.op == Op::kSub && difference.operands[0]->type == integers->type;
    if (is_centered && LargestInteger(difference.operands[1]) == 0)
      return Of(builder.Wrap(difference.operands[0]), depth, may_be_unsigned);
    for (const DType byte : {DType::kI8, DType::kU8}) {
      if (FitsIn(integers, byte) && (may_be_unsigned || IsSigned(byte)))
        return ByteOperand{Cast(integers, byte)};
    }
    if (FitsIn(integers, DType::kU8))
      return ByteOperand{Cast(integers - 128, DType::kI8), integers.Literal(-128)};
    if (!is_centered) return std::nullopt;
    Expr zero = builder.Wrap(difference.operands[1]);
    if (zero->producer->op == Op::kExpand) zero = builder.Wrap(zero->producer->operands[0]);
    const auto varies = [&](int64_t axis) { return -axis <= zero.rank() && zero.dim(axis) != 1; };
    if (std::ranges::any_of(depth, varies)) return std::nullopt;
    std::optional<ByteOperand> stored =
        Of(builder.Wrap(difference.operands[0]), depth, may_be_unsigned);
    if (stored) stored->zero = stored->zero ? *stored->zero + zero : zero;
    return stored;
  }
};

Expr SumOver(Expr integers, const Ints& axes) {
  return Reduce(Op::kReduceSum, Cast(integers, DType::kI32), axes);
}

std::optional<Expr> GemmOf(const Node& matmul, Expr a, Expr b, bool is_e4m3,
                           const PassOptions& options) {
  const Expr sums = a.builder().Emit(Op::kMatMul,
                                     {matmul.matmul().transpose_a ? SwapLastAxes(a) : a,
                                      matmul.matmul().transpose_b ? b : SwapLastAxes(b)},
                                     attr::MatMul{.transpose_b = true, .e4m3 = is_e4m3},
                                     {is_e4m3 ? DType::kF32 : DType::kI32});
  const Node& product = *sums->producer;
  if (product.op != Op::kMatMul || !FitsGemm(product)) return std::nullopt;
  if (options.PicksGenerated(matmul.origins)) return sums;
  return options.device.architecture().has_mma && SuitsCublasLt(product, options)
             ? std::optional(sums)
             : std::nullopt;
}

// (a - z) @ (b - w) = a @ b - w * (row sums of a) - z * (column sums of b - w), also where it
// wraps.
std::optional<Expr> MatMulAsBytes(const Node& matmul, Expr x, Expr weights,
                                  const PassOptions& options) {
  const bool transpose_a = matmul.matmul().transpose_a;
  const bool transpose_b = matmul.matmul().transpose_b;
  const int64_t a_depth = transpose_a ? -2 : -1;
  const int64_t b_depth = transpose_b ? -1 : -2;
  const std::optional<ByteOperand> a =
      ByteOperand::Of(x, {a_depth}, /*may_be_unsigned=*/options.PicksGenerated(matmul.origins));
  const std::optional<ByteOperand> b = ByteOperand::Of(weights, {b_depth}, false);
  if (!a || !b) return std::nullopt;
  std::optional<Expr> sums = GemmOf(matmul, a->bytes, b->bytes, /*is_e4m3=*/false, options);
  const auto placed = [&](Expr part, bool is_transposed) {
    Shape shape = part.shape();
    while (shape.size() < 2) shape.insert(shape.begin(), 1);
    return is_transposed && part->type.elements() > 1 ? SwapLastAxes(Reshape(part, shape)) : part;
  };
  if (sums && b->zero)
    sums =
        *sums - placed(*b->zero, transpose_b) * placed(SumOver(a->bytes, {a_depth}), transpose_a);
  if (sums && a->zero)
    sums = *sums - placed(*a->zero, transpose_a) * placed(SumOver(weights, {b_depth}), transpose_b);
  return sums;
}

// The operands and the result have their channels first.
std::optional<Expr> ConvolveByGemm(const Node& conv, Expr image, Expr filters, bool is_e4m3,
                                   const PassOptions& options) {
  const ConvShape own = AsPlanar(conv);
  if (own.transposed || own.groups != 1 || own.kernel.size() != 2 || own.flops() == 0 ||
      !options.PicksGenerated(conv.origins))
    return std::nullopt;
  // The zeros that folding adds to the filters would spread a NaN.
  const PixelFolding folding = is_e4m3 ? PixelFolding{} : PixelFolding::For(own);
  const ConvShape shape = folding.Apply(own);
  if (IsPointwise(shape) ? shape.wide_channels % kTileAlignment != 0
                         : !options.uses_wgmma() || !FitsWindowMatrix(shape, image.dtype()))
    return std::nullopt;
  const Ints to_last = ToLast(image.rank(), image.rank());
  const Expr pixels = Reshape(Transpose(image, to_last),
                              {shape.batch, shape.wide[0], shape.wide[1], shape.wide_channels});
  const Expr planar =
      Reshape(filters, {own.narrow_channels, own.wide_channels, own.kernel[0], own.kernel[1]});
  const Expr rows = IsPointwise(shape) ? pixels : WindowRows(pixels, shape);
  const Expr sums = image.builder().Emit(
      Op::kMatMul, {rows, FilterRows(folding.Filters(planar, own))},
      attr::MatMul{.transpose_b = true, .e4m3 = is_e4m3}, {is_e4m3 ? DType::kF32 : DType::kI32});
  if (sums->producer->op != Op::kMatMul || !FitsGemm(*sums->producer)) return std::nullopt;
  Shape last;
  for (const int64_t axis : to_last) last.push_back(conv.result()->shape()[axis]);
  return Transpose(Reshape(sums, last), InverseOrder(to_last));
}

// As a result with one channel.
Expr WindowSums(Expr image, const ConvShape& shape) {
  const Expr of_pixels = SumOver(image, {1});
  const Expr windows = PaddedWindows(of_pixels, shape, 2);
  const Shape result(windows.shape().begin(), windows.shape().begin() + image.rank());
  return Reshape(SumOver(windows, Range(image.rank(), windows.rank())), result);
}

// With the terms of MatMulAsBytes.
std::optional<Expr> ConvAsBytes(const Node& layer, Expr x, Expr weights,
                                const PassOptions& options) {
  const int64_t rank = x.rank();
  std::optional<ByteOperand> image = ByteOperand::Of(x, Range(-rank, 0), true);
  const std::optional<ByteOperand> filters = ByteOperand::Of(weights, Range(1 - rank, 0), false);
  // Float sums may take fp16 tensor cores instead, with no further pass over the image.
  const bool may_add_passes = layer.result()->dtype() == DType::kI32;
  if (!image || !filters || (filters->zero && !may_add_passes)) return std::nullopt;
  const Node* conv = &layer;
  if (image->zero) {
    // TMA pads with zeros, and not with the zero point.
    const Expr fill = Cast(Reshape(*image->zero, {}), image->bytes.dtype());
    const Expr padded = WithMargins(image->bytes, ConvShape::Of(layer), 2, fill);
    if (padded.shape() != x.shape()) {
      if (!may_add_passes || !FitsIn(*image->zero, fill.dtype())) return std::nullopt;
      attr::Conv unpadded = layer.conv();
      std::ranges::fill(unpadded.pads, 0);
      image->bytes = padded;
      conv = &x.builder().EmitNode(layer.op, {Cast(padded, DType::kI32), weights}, unpadded,
                                   layer.result_types());
    }
  }
  std::optional<Expr> sums =
      ConvolveByGemm(*conv, image->bytes, filters->bytes, /*is_e4m3=*/false, options);
  const auto per_channel = [&](Expr numbers) {
    Shape shape(rank - 1, 1);
    shape[0] = numbers->type.elements();
    return Reshape(numbers, shape);
  };
  if (sums && filters->zero)
    sums = *sums - per_channel(*filters->zero) * WindowSums(image->bytes, ConvShape::Of(*conv));
  if (sums && image->zero)
    sums = *sums - Reshape(*image->zero, {}) * per_channel(SumOver(weights, Range(1, rank)));
  return sums;
}

}  // namespace

std::optional<Expr> MultiplyAsBytes(const Node& layer, Expr x, Expr weights,
                                    const PassOptions& options) {
  return (IsConv(layer.op) ? ConvAsBytes : MatMulAsBytes)(layer, x, weights, options);
}

std::optional<Expr> MultiplyAsE4m3(const Node& layer, Expr x, Expr weights,
                                   const PassOptions& options) {
  if (!options.uses_wgmma()) return std::nullopt;
  return (IsConv(layer.op) ? ConvolveByGemm : GemmOf)(layer, x, weights, /*is_e4m3=*/true, options);
}

}  // namespace opf
