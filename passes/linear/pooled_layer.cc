#include "passes/linear/pooled_layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "passes/linear/constant_checks.h"

namespace opf {
namespace {

// Evenly spread elements of a constant, which may have been moved. Large weights stay unread.
std::vector<double> SampleOf(const Value* value) {
  constexpr int64_t kMostSamples = 1021;
  std::vector<double> sample;
  const Tensor* tensor = ConstantBehindViews(value);
  const int64_t count = tensor == nullptr ? 0 : std::min(kMostSamples, tensor->elements());
  sample.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    sample.push_back(tensor->At<double>(i * tensor->elements() / count));
  return sample;
}

// What of the result's pooling falls on one operand. `own` is its axis of rows or columns.
Pooling OnOperand(const Value* operand, const Pooling& result, bool is_left, bool is_transposed) {
  Pooling pooling = Pooling::None(operand->shape());
  for (int back = 3; back <= operand->type.rank(); ++back) {
    if (operand->shape().end()[-back] != 1) pooling.end()[-back] = result.end()[-back];
  }
  pooling.end()[is_left != is_transposed ? -2 : -1] = result.end()[is_left ? -2 : -1];
  return pooling;
}

Expr ScaledColumns(Expr b, Expr factors, const attr::MatMul& matmul) {
  const Shape shape = matmul.transpose_b ? Shape{b.dim(-2), 1} : Shape{b.dim(-1)};
  return Convert(b, factors.dtype()) * Reshape(factors, shape);
}

// As a sum along rows, it reads `a` in its stored type and fuses with what follows.
Expr RowsTimesVector(Expr a, Expr vector) {
  Shape row = vector.shape();
  row.end()[-2] = 1;
  row.back() = a.dim(-1);
  const Expr terms = a * Reshape(vector, row);
  return Reduce(Op::kReduceSum, terms, {terms.rank() - 1});
}

bool PoolTheSameBatchAxis(const Pooling& left, const Pooling& right) {
  for (int back = 3; back <= std::min(std::ssize(left), std::ssize(right)); ++back) {
    if (!left.end()[-back].is_none() && !right.end()[-back].is_none()) return true;
  }
  return false;
}

}  // namespace

bool KeepsPrecision(const Value* operand, double divisor, DType dtype) {
  if (divisor == 1 || !IsWeight(operand)) return true;
  const std::vector<double> sample = SampleOf(operand);
  const double sum = std::transform_reduce(sample.begin(), sample.end(), 0.0, std::plus(),
                                           [](double value) { return std::abs(value); });
  // Only in fp16 are weights that are not known likely to be that small.
  if (sum == 0) return dtype != DType::kF16;
  return sum / divisor > SmallestNormal(dtype) * static_cast<double>(sample.size());
}

bool MayMixSigns(const Value* operand) {
  const Tensor* tensor = ConstantBehindViews(operand);
  if (tensor == nullptr || tensor->elements() == 0) return true;
  const double sign = std::copysign(1.0, tensor->At<double>(0));
  for (int64_t i = 0; i < tensor->elements(); ++i) {
    if (!(tensor->At<double>(i) * sign > 0)) return true;
  }
  return false;
}

double CountElements(const Shape& shape) {
  constexpr int64_t kTypicalSize = 64;
  double elements = 1;
  for (const Dim& dim : shape)
    elements *= static_cast<double>(dim.is_constant() ? dim.constant() : kTypicalSize);
  return elements;
}

std::optional<PooledLayer> PoolMatMul(const Node& matmul, const Pooling& pooling) {
  const attr::MatMul& attributes = matmul.matmul();
  Value* const left = matmul.operands[0];
  Value* const right = matmul.operands[1];
  const Pooling of_left = OnOperand(left, pooling, true, attributes.transpose_a);
  const Pooling of_right = OnOperand(right, pooling, false, attributes.transpose_b);
  if (PoolTheSameBatchAxis(of_left, of_right)) return std::nullopt;
  const double depth = CountElements({left->shape().end()[attributes.transpose_a ? -2 : -1]});
  PooledLayer pooled{.flops_before = 2 * depth * CountElements(matmul.result()->shape()),
                     .flops_after = 2 * depth * CountElements(pooling.counts()),
                     .divisor = of_left.divisor() * of_right.divisor()};
  for (const auto& [own, other, of_own] :
       {std::tuple(left, right, &of_left), std::tuple(right, left, &of_right)}) {
    if (of_own->is_none()) continue;
    pooled.passes += IsWeight(own) ? 0 : 1;
    if (IsWeight(other)) {
      pooled.unmerged = other;
    } else {
      pooled.merged = own;
    }
  }
  const bool is_vector = pooling.back().count == 1 && pooling.back().length != 1;
  const bool stays_narrow = !is_vector && KeepsPrecision(left, of_left.divisor(), left->dtype()) &&
                            KeepsPrecision(right, of_right.divisor(), right->dtype());
  pooled.build = [=](Rewriter& builder, std::optional<Expr> factors) {
    const DType wide = Widened(left->dtype());
    const DType dtype = stays_narrow && !factors ? left->dtype() : wide;
    const auto pool = [&](Expr x, const Pooling& own) {
      return Convert(own.is_none() ? x : Pooled(x, own, own.divisor()), dtype);
    };
    const Expr columns = builder.Wrap(right);
    const Expr a = pool(builder.Wrap(left), of_left);
    const Expr b = pool(factors ? ScaledColumns(columns, *factors, attributes) : columns, of_right);
    if (is_vector && !attributes.transpose_a && !builder.options().portable)
      return RowsTimesVector(a, b) * attributes.alpha;
    return Convert(builder.Emit(Op::kMatMul, {a, b}, attributes), wide);
  };
  return pooled;
}

}  // namespace opf
