// Matmuls of 16-bit rows by packed weights, beyond the few rows of a matrix-vector product.
#include <cmath>

#include "codegen/matmul/choice.h"
#include "codegen/matmul/lowering.h"
#include "codegen/matmul/packed_tilings.h"
#include "codegen/quantized/packed_weights.h"
#include "codegen/quantized/quantized.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

bool DecodesInRegisters(const PackedWeights& packed, Expr a, int64_t bits) {
  const Tensor* common = IsLiteral(packed.zero_points) ? packed.zero_points->constant() : nullptr;
  const double zero = common != nullptr ? common->At<double>(0) : 0;
  return a.dtype() == DType::kF16 && packed.scales.dtype() == DType::kF16 &&
         packed.words.dim(1).constant() * ByteWidth(DType::kU32) % kTileAlignment == 0 &&
         (common != nullptr || packed.zero_points.dtype() == DType::kU8) &&
         zero == std::round(zero) && zero >= 0 && zero < std::exp2(bits);
}

// wgmma is faster than mma.sync, which with many rows repays a pass over the weights.
bool IsUnpackingFaster(const GemmProblem& packed, const PassOptions& options) {
  const GemmProblem plain = GemmProblem::Bare(GemmForm::k16Bit, 1, packed.m, packed.n, packed.k);
  const int64_t weights = packed.n * packed.k;
  const int64_t bytes = weights * kStepBytes / packed.step_elements() + weights * 2;
  return options.device.StreamingUs(bytes) + ChooseSplitK(plain, {}, options).time_us <
         ChoosePackedTilings(packed, options.device).front().time_us;
}

Replacement KeepWeightsPacked(Rewriter& r) {
  const Node& node = r.node();
  if (!IsHalf(r.operand(0).dtype()) || node.role != Role::kNone || !r.options().fuse ||
      Product(BatchOf(r.operand(1).shape())) != 1 || !FitsGemm(node) || !IsWeight(r.operand(1)))
    return {};
  const Expr b = Reshape(r.operand(1), {r.operand(1).dim(-2), r.operand(1).dim(-1)});
  const Expr weights = node.matmul().transpose_b ? b : SwapLastAxes(b);
  const std::optional<PackedWeights> packed = PackWeights(weights);
  if (!packed) return {};
  const Dim& k = weights.dim(1);
  const Expr rows = Reshape(node.matmul().transpose_a ? SwapLastAxes(r.operand(0)) : r.operand(0),
                            {1, r.operand(0)->type.elements() / k.constant(), k});
  const int64_t bits = CodeBits(packed->words, k);
  const GemmProblem problem =
      GemmProblem::Bare(bits == 4 ? GemmForm::kPacked4 : GemmForm::kPacked8, 1,
                        rows.dim(1).constant(), weights.dim(0).constant(), k.constant());
  if (!DecodesInRegisters(*packed, rows, bits) || !r.options().PicksGenerated(node.origins) ||
      IsUnpackingFaster(problem, r.options())) {
    const Node& unpack = r.EmitNode(
        Op::kUnpack, {packed->words, packed->scales, packed->zero_points}, {}, {weights->type});
    std::vector<Value*> operands = node.operands;
    operands[1] = unpack.result();
    attr::MatMul attributes = node.matmul();
    attributes.transpose_b = true;
    return Reshape(r.Emit(Op::kMatMul, operands, attributes, r.root()->type), r.root().shape());
  }
  const Expr words = Reshape(packed->words, {1, packed->words.dim(0), packed->words.dim(1)});
  return ScaledAndBiased(
      r, r.Emit(Op::kPackedMatMul, {rows, words, packed->scales, packed->zero_points}));
}

}  // namespace

Rule PackedWeightsRule() { return {"packed-weights", {Op::kMatMul}, KeepWeightsPacked}; }

}  // namespace opf
