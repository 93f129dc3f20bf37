#include <Eigen/Core>

#include "ir/eval/evaluator.h"
#include "ir/eval/primitives.h"
#include "ir/graph/infer.h"

namespace opf {
namespace {

// For each matmul of the batch, which matrix of `operand` it takes.
Ints MatrixNumbers(const Tensor& operand, const Ints& batch) {
  const Ints own = ToInts(BatchOf(ToShape(operand.sizes())));
  return BroadcastTo(Tensor::Of(DType::kI64, own, Range(0, Product(own))), batch)
      .ToVector<int64_t>();
}

template <class Scalar>
Tensor Multiply(const Tensor& a, const Tensor& b, const attr::MatMul& attributes,
                const Ints& sizes) {
  using RowMajor = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const MatMulShape shape = MeasureMatMul(ToShape(a.sizes()), ToShape(b.sizes()), attributes);
  const int64_t m = shape.m.constant();
  const int64_t n = shape.n.constant();
  const auto matrix = [](const Tensor& tensor, int64_t number) {
    const int64_t rows = tensor.sizes().end()[-2];
    const int64_t columns = tensor.sizes().back();
    return Eigen::Map<const RowMajor>(
        reinterpret_cast<const Scalar*>(tensor.data()) + number * rows * columns, rows, columns);
  };
  const Ints lefts = MatrixNumbers(a, ToInts(shape.batch));
  const Ints rights = MatrixNumbers(b, ToInts(shape.batch));
  Tensor result(a.dtype(), sizes);
  RowMajor transposed;
  for (int64_t i = 0; i < std::ssize(lefts); ++i) {
    Eigen::Map<RowMajor> out(reinterpret_cast<Scalar*>(result.mutable_data()) + i * m * n, m, n);
    const auto stored = matrix(a, lefts[i]);
    // Copying the rare transposed left side halves the matmul kernels that are compiled.
    if (attributes.transpose_a) transposed = stored.transpose();
    const Eigen::Map<const RowMajor> left(
        attributes.transpose_a ? transposed.data() : stored.data(), m, shape.k.constant());
    if (attributes.transpose_b) {
      out.noalias() = left * matrix(b, rights[i]).transpose();
    } else {
      out.noalias() = left * matrix(b, rights[i]);
    }
  }
  return result;
}

}  // namespace

Tensor EvaluateMatMul(const std::vector<Tensor>& operands, const attr::MatMul& attributes,
                      const Type& type) {
  Tensor result = WithMatMulScalar(type.dtype, [&]<class Scalar>(Scalar, DType wide) {
    return Multiply<Scalar>(operands[0].As(wide), operands[1].As(wide), attributes, type.sizes());
  });
  const DType wide = result.dtype();
  const Type wide_type{wide, type.shape};
  if (attributes.alpha != 1) {
    result =
        EvaluateElementwise(Op::kMul, {result, Tensor::Scalar(wide, attributes.alpha)}, wide_type);
  }
  if (operands.size() == 3) {
    result = EvaluateElementwise(Op::kAdd, {result, operands[2].As(wide)}, wide_type);
  }
  return result.As(type.dtype);
}

Tensor EvaluatePackedMatMul(const std::vector<Tensor>& operands, const Type& type) {
  const Ints sizes = {operands[1].sizes()[0], operands[0].sizes()[1]};
  const Ints words = operands[1].ToVector<int64_t>();
  const std::vector<double> scales = operands[2].ToVector<double>();
  const std::vector<double> zero_points = operands[3].ToVector<double>();
  std::vector<double> weights(Product(sizes));
  const size_t per_word = weights.size() / words.size();
  const size_t bits = 32 / per_word;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto code =
        static_cast<double>(words[i / per_word] >> (i % per_word * bits) & ((1 << bits) - 1));
    weights[i] = (code - zero_points[i / (weights.size() / zero_points.size())]) *
                 scales[i / (weights.size() / scales.size())];
  }
  return EvaluateMatMul({operands[0].As(DType::kF32), Tensor::Of(DType::kF32, sizes, weights)},
                        {.transpose_b = true}, type);
}

}  // namespace opf
