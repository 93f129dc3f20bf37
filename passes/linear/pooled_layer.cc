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

// As a sum along rows, it reads the rows in their stored type and fuses with what follows.
Expr RowsTimesVector(const std::vector<Expr>& rows, const std::vector<Expr>& vectors) {
  Shape row = vectors[0].shape();
  row.end()[-2] = 1;
  row.back() = rows[0].dim(-1);
  Expr terms = rows[0] * Reshape(vectors[0], row);
  for (size_t i = 1; i < rows.size(); ++i) terms = terms + rows[i] * Reshape(vectors[i], row);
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

bool MayMixSigns(const Value* operand, std::optional<Expr> factors) {
  if (factors && MayMixSigns(*factors)) return true;
  const Tensor* tensor = ConstantBehindViews(operand);
  if (tensor == nullptr || tensor->elements() == 0) return true;
  const double sign = std::copysign(1.0, tensor->At<double>(0));
  for (int64_t i = 0; i < tensor->elements(); ++i) {
    if (!(tensor->At<double>(i) * sign > 0)) return true;
  }
  return false;
}

std::vector<Expr> SumsThatKeepNaN(Expr weights, const std::function<Expr(Expr)>& sum) {
  weights = Convert(weights, Widened(weights.dtype()));
  const auto has_any = [&](Op relation) {
    return Apply(Op::kGreater, sum(Cast(Apply(relation, weights, 0), weights.dtype())), 0);
  };
  const Expr is_mixed = Apply(Op::kAnd, has_any(Op::kLessOrEqual), has_any(Op::kGreaterOrEqual));
  const Expr sums = sum(weights);
  const Expr halves = sums * 0.5;
  return {Where(is_mixed, sums, halves), Where(is_mixed, sums.Literal(0), halves)};
}

double CountElements(const Shape& shape) {
  constexpr int64_t kTypicalSize = 64;
  double elements = 1;
  for (const Dim& dim : shape)
    elements *= static_cast<double>(dim.is_constant() ? dim.constant() : kTypicalSize);
  return elements;
}

namespace {

struct PooledMatMulBuilder {
  Value *left, *right;
  const Value* merged;
  Pooling of_left, of_right;
  attr::MatMul attributes;
  bool is_vector;

  // An operand in one part, or in two that keep NaN.
  static std::vector<Expr> Parts(Expr x, const Pooling& own, bool keeps_nan, bool is_merged,
                                 DType dtype) {
    const auto sum = [&](Expr terms) {
      return own.is_none() ? terms : Pooled(terms, own, own.divisor());
    };
    std::vector<Expr> parts =
        keeps_nan && is_merged ? SumsThatKeepNaN(x, sum) : std::vector(keeps_nan ? 2 : 1, sum(x));
    for (Expr& part : parts) part = Convert(part, dtype);
    return parts;
  }

  Expr operator()(Rewriter& builder, std::optional<Expr> factors) const {
    const bool stays_narrow = !is_vector && !factors &&
                              KeepsPrecision(left, of_left.divisor(), left->dtype()) &&
                              KeepsPrecision(right, of_right.divisor(), right->dtype());
    const DType wide = Widened(left->dtype());
    const DType dtype = stays_narrow ? left->dtype() : wide;
    const bool keeps_nan = merged != nullptr && MayMixSigns(merged, factors);
    const Expr columns = builder.Wrap(right);
    const std::vector<Expr> a =
        Parts(builder.Wrap(left), of_left, keeps_nan, merged == left, dtype);
    const std::vector<Expr> b =
        Parts(factors ? ScaledColumns(columns, *factors, attributes) : columns, of_right, keeps_nan,
              merged == right, dtype);
    if (is_vector && !attributes.transpose_a && !builder.options().portable)
      return RowsTimesVector(a, b) * attributes.alpha;
    return Convert(builder.Emit(Op::kMatMul,
                                {Concat(a, left->type.rank() - (attributes.transpose_a ? 2 : 1)),
                                 Concat(b, right->type.rank() - (attributes.transpose_b ? 1 : 2))},
                                attributes),
                   wide);
  }
};

}  // namespace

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
  if (pooled.merged != nullptr && MayMixSigns(pooled.merged)) pooled.flops_after *= 2;
  pooled.build = PooledMatMulBuilder{left,
                                     right,
                                     pooled.merged,
                                     of_left,
                                     of_right,
                                     attributes,
                                     pooling.back().count == 1 && pooling.back().length != 1};
  return pooled;
}

}  // namespace opf
