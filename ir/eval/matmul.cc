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
    const auto widened = [&](const Tensor& x) {
      if (!attributes.e4m3) return x.As(wide);
      return EvaluateElementwise(Op::kFromE4m3, {x}, {DType::kF32, ToShape(x.sizes())}).As(wide);
    };
    return Multiply<Scalar>(widened(operands[0]), widened(operands[1]), attributes, type.sizes());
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

Tensor EvaluateUnpack(std::span<const Tensor> operands, const Type& type) {
  const Ints words = operands[0].ToVector<int64_t>();
  const std::vector<double> scales = operands[1].ToVector<double>();
  const std::vector<double> zero_points = operands[2].ToVector<double>();
  std::vector<double> weights(type.elements());
  const int64_t per_word = std::ssize(weights) / std::ssize(words);
  const int64_t bits = 32 / per_word;
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const auto code = static_cast<double>(words[i / per_word] >> CodeShift(i % per_word, bits) &
                                          ((1 << bits) - 1));
    weights[i] = (code - zero_points[i / (std::ssize(weights) / std::ssize(zero_points))]) *
                 scales[i / (std::ssize(weights) / std::ssize(scales))];
  }
  return Tensor::Of(type.dtype, type.sizes(), weights);
}

Tensor EvaluatePackedMatMul(const std::vector<Tensor>& operands, const Type& type) {
  const Type weights{DType::kF32, {type.shape.back(), operands[0].sizes().back()}};
  return EvaluateMatMul(
      {operands[0].As(DType::kF32), EvaluateUnpack(std::span(operands).subspan(1), weights)},
      {.transpose_b = true}, type);
}

}  // namespace opf
