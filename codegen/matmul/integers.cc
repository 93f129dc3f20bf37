#include "codegen/matmul/integers.h"

#include <algorithm>

#include "codegen/matmul/split_fp32.h"
#include "codegen/scalar/integer_ranges.h"
#include "ir/graph/infer.h"

namespace opf {
namespace {

// Every integer up to these is exact in fp16, and in fp32. Below the second, tensor cores have
// nothing to truncate, in whatever order they add.
constexpr double kExactInFp16 = 0x1p11;
constexpr double kExactInFp32 = 0x1p24;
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

Replacement IntegersAsHalves(Rewriter& r) {
  const Node& node = r.node();
  const DType dtype = r.root().dtype();
  if (dtype != DType::kI32 || node.matmul().alpha != 1 || r.root()->type.elements() == 0) return {};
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

}  // namespace

Rule IntegersAsHalvesRule() { return {"integers-as-halves", {Op::kMatMul}, IntegersAsHalves}; }

}  // namespace opf
