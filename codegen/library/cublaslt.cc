#include "codegen/library/cublaslt.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/strings/str_cat.h"
#include "codegen/emitters.h"
#include "codegen/library/plain_kernel.h"
#include "codegen/scalar/roofline.h"
#include "codegen/scalar/strided_operand.h"
#include "ir/graph/infer.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

constexpr int64_t kFastAlignment = 16;
constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();

// The layout of an operand in the value that lies `views` views before it.
std::optional<MatrixLayout> LayoutThrough(const Node& matmul, int side, int views) {
  const Value* value = matmul.operands[side];
  Ints extents = {Product(BatchOf(value->shape())).constant(), value->shape().end()[-2].constant(),
                  value->shape().back().constant()};
  const std::optional<Strides> found = StridesThrough(value, ViewMaps(value, views));
  if (!found || found->is_scattered) return std::nullopt;
  Ints strides = {found->matrix, found->row, found->column};
  if (side == 0 ? matmul.matmul().transpose_a : matmul.matmul().transpose_b) {
    std::swap(extents[1], extents[2]);
    std::swap(strides[1], strides[2]);
  }
  if (found->offset * ByteWidth(value->dtype()) % kFastAlignment != 0) return std::nullopt;
  for (const auto& [outer, inner] : {std::pair(1, 2), std::pair(2, 1)}) {
    const int64_t pitch = extents[outer] == 1 ? extents[inner] : strides[outer];
    if ((extents[inner] == 1 || strides[inner] == 1) && pitch >= extents[inner] &&
        pitch <= kMaxExtent) {
      // Its 8-bit kernels read both operands along K, in aligned rows.
      if (HasByteOperands(matmul) && (inner != 2 - side || pitch % kFastAlignment != 0)) continue;
      return MatrixLayout{.offset = found->offset,
                          .batch_stride = strides[0],
                          .pitch = pitch,
                          .transposed = outer == 2};
    }
  }
  return std::nullopt;
}

// With one B for the whole batch, evenly spaced rows of A make one tall matmul.
void FoldBatchIntoRows(CublasLtCall& call) {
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

CublasLtCall DescribeMatMul(const Region& region, const Node& matmul,
                            const std::array<MatrixLayout, 2>& operands,
                            const PassOptions& options) {
  const MatMulShape shape = MeasureMatMul(matmul);
  const DType operand_type = matmul.matmul().e4m3 ? DType::kF8E4M3 : matmul.operands[0]->dtype();
  CublasLtCall call{.batch = Product(shape.batch).constant(),
                    .m = shape.m.constant(),
                    .n = shape.n.constant(),
                    .k = shape.k.constant(),
                    .a = operands[0],
                    .b = operands[1],
                    .operand_type = operand_type,
                    .result_type = matmul.result()->dtype(),
                    .tf32 = operand_type == DType::kF32 && options.precision == Precision::kTf32,
                    .alpha = matmul.matmul().alpha};
  if (matmul.operands.size() == 3) {
    const Value* addend = matmul.operands[2];
    const bool is_row =
        IsBias(addend->shape(), matmul.result()->shape()) && operand_type != DType::kF64;
    call.addend = is_row ? CublasLtCall::Addend::kBias : CublasLtCall::Addend::kMatrix;
    call.addend_argument = region.InputIndex(addend);
  }
  const Op last = region.outputs[0]->producer->op;
  if (last == Op::kRelu) call.activation = CublasLtCall::Activation::kRelu;
  if (last == Op::kGeluTanh) call.activation = CublasLtCall::Activation::kGeluTanh;
  FoldBatchIntoRows(call);
  return call;
}

// Too thin for tensor cores, and so small that the library's launch is all of its time. As plain
// arithmetic it also fuses with its neighbours.
bool IsFasterAsPlainKernel(const Node& matmul, const PassOptions& options) {
  // A row kernel is slow on many short sums, and fast on a few long ones.
  constexpr double kMostInShortSums = 1 << 18;
  constexpr double kMostInFewColumns = 1 << 22;
  constexpr int64_t kLongestThinSum = 4096;
  if (options.matmul_backend != MatMulBackend::kAuto || !options.fuse || HasByteOperands(matmul) ||
      matmul.result()->dtype() == DType::kF64)
    return false;
  const MatMulShape shape = MeasureMatMul(matmul);
  const int64_t k = shape.k.constant();
  const double products =
      static_cast<double>(matmul.result()->type.elements()) * static_cast<double>(k);
  if (k < 16) return products <= kMostInShortSums;
  return shape.n.constant() < 8 && k <= kLongestThinSum && !matmul.matmul().transpose_a &&
         products <= kMostInFewColumns;
}

class CublasLtEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kCublasLt; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& options) const override {
    return SuitsCublasLt(node, options);
  }

  int ReadableViews(const Node& matmul, int operand,
                    const PassOptions& /*options*/) const override {
    if (operand >= 2) return 0;
    return MostReadableViews(matmul.operands[operand], [&](int views) {
      return LayoutThrough(matmul, operand, views).has_value();
    });
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    const OrRefusal<CublasLtCall> call = Describe(region, *anchor, options);
    if (!call) return call.refusal();
    const DeviceDescription& device = options.device;
    return RooflineCost(region, device.matmul_flops_per_us(call->operand_type, call->tf32),
                        device.rates().arithmetic_efficiency, device);
  }

  std::vector<Call> Emit(const Region& region, const Node* anchor,
                         const PassOptions& options) const override {
    return WithPlainKernel(*Describe(region, *anchor, options), region, options);
  }

  Refusal RefusePrologue() const override {
    return {Refusal::Kind::kOperand, "a library call reads its operands from memory",
            "only a view or a constant scale can move into an operand"};
  }

  Refusal RefuseEpilogue() const override {
    return {Refusal::Kind::kEpilogue,
            "cuBLASLt's epilogue takes only a scale, a bias and ReLU (or a 16-bit tanh GELU), on a "
            "matmul that nothing else reads",
            absl::StrCat(SpellOption("products", "generated"), " gives it a generated epilogue")};
  }

 private:
  OrRefusal<CublasLtCall> Describe(const Region& region, const Node& matmul,
                                   const PassOptions& options) const {
    const Node& last = *region.nodes.back();
    const bool activates = !HasByteOperands(matmul) && IsLibraryActivation(last) &&
                           last.operands[0] == matmul.result() &&
                           matmul.result()->users.size() == 1;
    if (&last != &matmul && !activates) return RefuseEpilogue();
    std::array<MatrixLayout, 2> operands;
    int64_t nodes = activates ? 2 : 1;
    for (const int side : {0, 1}) {
      const std::optional<StoredOperand> stored = FindStored(region, matmul.operands[side]);
      if (!stored || stored->views > ReadableViews(matmul, side, options)) return RefusePrologue();
      const std::optional<MatrixLayout> layout = LayoutThrough(matmul, side, stored->views);
      if (!layout) return RefusePrologue();
      operands[side] = *layout;
      operands[side].argument = stored->argument;
      nodes += stored->views;
    }
    if (nodes != std::ssize(region.nodes) || region.outputs.size() > 1) return RefusePrologue();
    return DescribeMatMul(region, matmul, operands, options);
  }
};

// Of a MatMul that has byte operands.
bool AreBytesForCublasLt(const Node& matmul) {
  const MatMulShape shape = MeasureMatMul(matmul);
  return (matmul.matmul().e4m3 || IsSigned(matmul.operands[0]->dtype())) &&
         !matmul.matmul().transpose_a && matmul.matmul().transpose_b &&
         matmul.operands.size() == 2 && shape.k.constant() % kFastAlignment == 0 &&
         shape.n.constant() % kFastAlignment == 0;
}

}  // namespace

const Emitter& TheCublasLtEmitter() {
  static const CublasLtEmitter kEmitter;
  return kEmitter;
}

bool SuitsCublasLt(const Node& node, const PassOptions& options) {
  if (node.op != Op::kMatMul || node.role == Role::kMatVec ||
      !(HasByteOperands(node) ? AreBytesForCublasLt(node) : IsFloat(node.result()->dtype())))
    return false;
  const MatMulShape shape = MeasureMatMul(node);
  return options.uses_libraries() && !IsFasterAsPlainKernel(node, options) &&
         std::max({shape.m.constant(), shape.n.constant(), shape.k.constant()}) <= kMaxExtent;
}

bool IsLibraryActivation(const Node& user) {
  if (user.op != Op::kRelu && user.op != Op::kGeluTanh) return false;
  // The library's GELU is only as exact as a 16-bit result needs.
  const DType dtype = user.result()->dtype();
  return IsHalf(dtype) || (dtype == DType::kF32 && user.op == Op::kRelu);
}

}  // namespace opf
