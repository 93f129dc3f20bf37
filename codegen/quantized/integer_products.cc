#include <algorithm>
#include <bit>

#include "codegen/conv/schedule.h"
#include "codegen/matmul/split_fp32.h"
#include "codegen/quantized/byte_products.h"
#include "codegen/quantized/quantized.h"
#include "codegen/scalar/integer_ranges.h"
#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"

namespace opf {
namespace {

// Of K: one step of a GEMM.
constexpr int64_t kSliceMultiple = 64;

// [..., slices, rows, length]
Expr SlicedAlongK(Expr x, int64_t slices, int64_t length) {
  Shape shape = x.shape();
  shape.back() = slices;
  shape.emplace_back(length);
  Ints order = Range(0, x.rank() + 1);
  std::swap(order[x.rank() - 2], order[x.rank() - 1]);
  return Transpose(Reshape(PadToMultiple(x, slices * length), shape), order);
}

Expr WithKLast(Expr x, bool is_last) { return is_last ? x : SwapLastAxes(x); }

Replacement MultiplyIntegers(Rewriter& r) {
  const Node& node = r.node();
  const DType dtype = r.root().dtype();
  if (r.operand(0).dtype() != DType::kI32 || node.matmul().alpha != 1 ||
      r.root()->type.elements() == 0)
    return {};
  if (const auto sums = MultiplyAsBytes(node, r.operand(0), r.operand(1), r.options()))
    return node.operands.size() == 3 ? *sums + r.operand(2) : *sums;
  const int64_t k = MeasureMatMul(node).k.constant();
  if (k < 16 || r.root().dim(-1).constant() < 8) return {};
  const double most_a = std::max(LargestInteger(r.operand(0)), 1.0);
  const double most_b = std::max(LargestInteger(r.operand(1)), 1.0);
  const auto exact_k = static_cast<int64_t>(kExactInFp32 / (most_a * most_b));
  if (std::max(most_a, most_b) > kExactInFp16 || exact_k < std::min(k, kSliceMultiple)) return {};

  Expr a = WithKLast(Cast(r.operand(0), DType::kF16), !node.matmul().transpose_a);
  const Expr b = WithKLast(Cast(r.operand(1), DType::kF16), node.matmul().transpose_b);
  if (b.rank() == 2) a = Reshape(a, {a->type.elements() / k, k});
  const auto multiply = [&](Expr left, Expr right) {
    return Cast(
        r.Emit(Op::kMatMul, {left, right}, attr::MatMul{.transpose_b = true}, {DType::kF32}),
        dtype);
  };
  const int64_t slices = k <= exact_k ? 1 : CeilDiv(k, exact_k / kSliceMultiple * kSliceMultiple);
  const int64_t length = RoundUp(CeilDiv(k, slices), kSliceMultiple);
  Expr sums = slices == 1
                  ? multiply(a, b)
                  : multiply(SlicedAlongK(a, slices, length), SlicedAlongK(b, slices, length));
  if (slices > 1) sums = Reduce(Op::kReduceSum, sums, {sums.rank() - 3});
  sums = Reshape(sums, r.root().shape());
  return node.operands.size() == 3 ? sums + r.operand(2) : sums;
}

// Where one sum could be too large, each slice of the input channels has a convolution.
Replacement ConvolveIntegers(Rewriter& r) {
  const Node& node = r.node();
  if (r.root().dtype() != DType::kI32 || r.root()->type.elements() == 0 ||
      r.operand(0)->type.elements() == 0)
    return {};
  if (const auto sums = MultiplyAsBytes(node, r.operand(0), r.operand(1), r.options()))
    return *sums;
  const ConvShape shape = ConvShape::Of(node);
  const double most_x = std::max(LargestInteger(r.operand(0)), 1.0);
  const double most_weight = std::max(LargestInteger(r.operand(1)), 1.0);
  const int64_t channels = shape.input_channels();
  const int64_t exact =
      static_cast<int64_t>(kExactInFp32 / (most_x * most_weight)) / Product(shape.kernel);
  if (std::max(most_x, most_weight) > kExactInFp16 ||
      exact < (shape.groups > 1 ? channels : std::min<int64_t>(channels, 8)))
    return {};
  const int64_t step = exact >= channels
                           ? channels
                           : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(exact)));
  const std::array halves = {Cast(r.operand(0), DType::kF16), Cast(r.operand(1), DType::kF16)};
  std::optional<Expr> total;
  for (int64_t first = 0; first < channels; first += step) {
    const auto part = [&](Expr x) {
      return step == channels ? x : Slice(x, 1, first, std::min(step, channels - first));
    };
    const Expr sums = r.Emit(Op::kConv, {part(halves[0]), part(halves[1])}, node.attributes,
                             {DType::kF32, r.root().shape()});
    if (!TileOperandsOf(*sums->producer, r.options())) return {};
    total = total ? *total + Cast(sums, DType::kI32) : Cast(sums, DType::kI32);
  }
  return *total;
}

}  // namespace

Rule IntegerConvRule() { return {"integer-product", {Op::kConv}, ConvolveIntegers}; }

Rule IntegerMatMulRule() { return {"integer-product", {Op::kMatMul}, MultiplyIntegers}; }

}  // namespace opf
