#include "codegen/library/cublaslt.h"

#include <algorithm>
#include <limits>

#include "ir/graph/infer.h"
#include "codegen/scalar/strided_operand.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int64_t kFastAlignment = 16;
constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();

// The layout of an operand in the value that lies `views` views before it.
std::optional<MatrixLayout> LayoutThrough(const Node& matmul, int side, int views) {
  const Value* value = matmul.operands[side];
  Ints extents = {Product(BatchOf(value->shape())).constant(), value->shape().end()[-2].constant(),
                  value->shape().back().constant()};
  const std::optional<Strides> found = StridesThrough(value, views);
  if (!found) return std::nullopt;
  Ints strides = {found->matrix, found->row, found->column};
  if (side == 0 ? matmul.attributes.transpose_a : matmul.attributes.transpose_b) {
    std::swap(extents[1], extents[2]);
    std::swap(strides[1], strides[2]);
  }
  if (found->offset * ByteWidth(value->dtype()) % kFastAlignment != 0) return std::nullopt;
  for (const auto& [outer, inner] : {std::pair(1, 2), std::pair(2, 1)}) {
    const int64_t pitch = extents[outer] == 1 ? extents[inner] : strides[outer];
    if ((extents[inner] == 1 || strides[inner] == 1) && pitch >= extents[inner] &&
        pitch <= kMaxExtent) {
      return MatrixLayout{.offset = found->offset,
                          .batch_stride = strides[0],
                          .pitch = pitch,
                          .transposed = outer == 2};
    }
  }
  return std::nullopt;
}

MatrixLayout DescribeOperand(const Region& region, const Node& matmul, int side) {
  const auto [argument, views] = FindStored(region, matmul.operands[side]);
  std::optional<MatrixLayout> layout = LayoutThrough(matmul, side, views);
  if (!layout)
    throw InternalError("the library cannot read an operand of ", Describe(matmul.origins));
  layout->argument = argument;
  return *layout;
}

// With one B for the whole batch, evenly spaced rows of A make one tall product.
void FoldBatchIntoRows(ProductCall& call) {
  MatrixLayout& a = call.a;
  if (call.batch == 1 || call.b.batch_stride != 0 || a.transposed ||
      call.batch * call.m > kMaxExtent) {
    return;
  }
  if (call.m == 1 && a.batch_stride >= call.k) a.pitch = a.batch_stride;
  if (a.batch_stride != call.m * a.pitch) return;
  call.m *= std::exchange(call.batch, 1);
  a.batch_stride = 0;
}

}  // namespace

bool IsBias(const Shape& addend, const Shape& shape) {
  return addend.empty() || (Product(addend) == addend.back() && BroadcastsTo(addend, shape));
}

bool SuitsCublasLt(const Node& node, const PassOptions& options) {
  if (node.op != Op::kMatMul || !IsFloat(node.result()->dtype())) return false;
  const ProductShape shape = MeasureProduct(node);
  return options.uses_libraries() &&
         std::max({shape.m.constant(), shape.n.constant(), shape.k.constant()}) <= kMaxExtent;
}

int ReadableViews(const Node& matmul, int side) {
  return MostReadableViews(matmul.operands[side], [&](int views) {
    return LayoutThrough(matmul, side, views).has_value();
  });
}

bool IsLibraryActivation(const Node& user) {
  if (user.op != Op::kRelu && user.op != Op::kGeluTanh) return false;
  // The library's GELU is only as exact as a 16-bit result needs.
  const DType dtype = user.result()->dtype();
  return IsHalf(dtype) || (dtype == DType::kF32 && user.op == Op::kRelu);
}

ProductCall DescribeProduct(const Region& region, const Node& matmul, const PassOptions& options) {
  const ProductShape shape = MeasureProduct(matmul);
  const DType operand_type = matmul.operands[0]->dtype();
  ProductCall call{.batch = Product(shape.batch).constant(),
                   .m = shape.m.constant(),
                   .n = shape.n.constant(),
                   .k = shape.k.constant(),
                   .a = DescribeOperand(region, matmul, 0),
                   .b = DescribeOperand(region, matmul, 1),
                   .operand_type = operand_type,
                   .result_type = matmul.result()->dtype(),
                   .tf32 = operand_type == DType::kF32 && options.precision == Precision::kTf32,
                   .alpha = matmul.attributes.alpha};
  if (matmul.operands.size() == 3) {
    const Value* addend = matmul.operands[2];
    const bool is_row =
        IsBias(addend->shape(), matmul.result()->shape()) && operand_type != DType::kF64;
    call.addend = is_row ? ProductCall::Addend::kBias : ProductCall::Addend::kMatrix;
    call.addend_argument = region.InputIndex(addend);
  }
  const Op last = region.outputs[0]->producer->op;
  if (last == Op::kRelu) call.activation = ProductCall::Activation::kRelu;
  if (last == Op::kGeluTanh) call.activation = ProductCall::Activation::kGeluTanh;
  FoldBatchIntoRows(call);
  return call;
}

}  // namespace opf
