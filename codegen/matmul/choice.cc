#include "codegen/matmul/choice.h"

#include <algorithm>

#include "codegen/library/cublaslt.h"
#include "codegen/matmul/im2col.h"
#include "codegen/matmul/operands.h"
#include "codegen/matvec/lowering.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// One B for the whole batch makes it one tall GEMM.
GemmProblem ProblemOf(const Node& matmul, GemmForm form) {
  const MatMulShape shape = MeasureMatMul(matmul);
  const int64_t batch = Product(shape.batch).constant();
  const int64_t matrices = Product(BatchOf(matmul.operands[1]->shape())) == 1 ? 1 : batch;
  return GemmProblem::Bare(form, matrices, batch / matrices * shape.m.constant(),
                           shape.n.constant(), shape.k.constant());
}

// As for the norms of a transformer.
RowKernelsAround FindRowKernels(const Node& matmul) {
  constexpr int kMostStepsToNorm = 6;
  const auto find_norm = [](bool passes_views) {
    return [passes_views](const Node& node) {
      if (IsReduce(node.op) && node.reduce().axes == Ints{node.result()->type.rank() - 1})
        return Visit::kFound;
      return FollowIf(IsElementwise(node.op) || node.op == Op::kReshape ||
                      (passes_views && IsView(node.op)));
    };
  };
  return {WalkProducers(matmul.operands[0], 2 * kMostStepsToNorm, find_norm(true)).found != nullptr,
          WalkUsers(matmul.result(), kMostStepsToNorm, find_norm(false)).found != nullptr};
}

// Of the kernels that the library would need besides its own, and that our GEMM does without.
double LeftToOtherKernelsUs(const Node& matmul, const DeviceDescription& device) {
  const Value* result = matmul.result();
  if (result->users.size() == 1 && IsLibraryActivation(*result->users[0]))
    result = result->users[0]->result();
  const bool has_weights = IsWeight(matmul.operands[1]);
  const auto is_epilogue = [&](const Node* user) {
    return IsElementwise(user->op) || user->op == Op::kSlice || (has_weights && IsView(user->op));
  };
  const bool has_sibling =
      has_weights && std::ranges::count(matmul.operands[0]->users, Op::kMatMul, &Node::op) > 1;
  return (std::ranges::all_of(result->users, is_epilogue)
              ? device.StreamingUs(2 * result->type.bytes())
              : 0) +
         (has_sibling ? device.rates().launch_us : 0);
}

// By programmatic dependent launch, our GEMM starts beside the kernel before it and fetches its
// weights meanwhile.
double SavedByPdlUs(const Node& matmul, const DeviceDescription& device) {
  constexpr int kMostViews = 16;
  const bool follows_kernel = WalkProducers(matmul.operands[0], kMostViews, [](const Node& node) {
                                if (IsView(node.op) || node.op == Op::kConvert)
                                  return Visit::kFollow;
                                return node.op == Op::kInput ? Visit::kStop : Visit::kFound;
                              }).found != nullptr;
  if (!device.architecture().has_pdl || !follows_kernel || !IsWeight(matmul.operands[1])) return 0;
  return device.rates().chained_library.start_us - device.rates().chained_gemm.start_us;
}

bool IsGemmFaster(const Node& matmul, const PassOptions& options) {
  if (ReadsWindows(matmul.operands[0], options)) return true;
  const GemmChoice choice = ChooseGemm(matmul, matmul.operands[0], options);
  const GemmProblem problem = ProblemOf(matmul, choice.form);
  // The model counts on B being split once, when the plan loads.
  if (problem.is_split() && !IsWeight(matmul.operands[1])) return false;
  const double ours_us =
      problem.is_split() ? choice.split_k.time_us : ChooseSplitK(problem, {}, options).time_us;
  return ours_us - SavedByPdlUs(matmul, options.device) <
         PredictLibraryUs(problem, options) + LeftToOtherKernelsUs(matmul, options.device);
}

}  // namespace

bool FitsGemm(const Node& matmul) {
  const MatMulShape shape = MeasureMatMul(matmul);
  // Less would leave most of each instruction idle.
  return matmul.result()->type.elements() > 0 && shape.k.constant() >= 16 &&
         shape.n.constant() >= 8 &&
         Product(shape.batch).constant() * std::max(shape.m.constant(), shape.n.constant()) <=
             kMaxGemmExtent &&
         shape.k.constant() <= kMaxGemmExtent;
}

bool WantsGemm(const Node& matmul, const PassOptions& options) {
  if (matmul.op != Op::kMatMul || matmul.role == Role::kMatVec || !FitsGemm(matmul)) return false;
  if (HasByteOperands(matmul))
    return options.PicksGenerated(matmul.origins) || !SuitsCublasLt(matmul, options);
  const MatMulShape shape = MeasureMatMul(matmul);
  const DType dtype = matmul.operands[0]->dtype();
  const bool splits = !options.strict && (shape.m != 1 || options.uses_wgmma());
  if (dtype == DType::kF32 ? options.precision != Precision::kTf32 && !splits : !IsHalf(dtype))
    return false;
  return options.PicksGenerated(matmul.origins, IsGemmFaster(matmul, options));
}

bool TakesGeneratedEpilogue(const Node& matmul, const PassOptions& options) {
  return WantsMatVec(matmul, options) || WantsGemm(matmul, options);
}

bool IsStoredByGemm(const Value* value, const PassOptions& options) {
  constexpr int kMostSteps = 24;
  const Node* matmul =
      WalkProducers(value, kMostSteps, [](const Node& node) {
        if (node.op == Op::kMatMul) return Visit::kFound;
        return FollowIf(IsElementwise(node.op) || IsView(node.op) || node.op == Op::kConcat);
      }).found;
  return matmul != nullptr && matmul->result()->type.elements() == value->type.elements() &&
         WantsGemm(*matmul, options);
}

GemmChoice ChooseGemm(const Node& matmul, const Value* a, const PassOptions& options) {
  using enum GemmForm;
  const RowKernelsAround around = FindRowKernels(matmul);
  const std::optional<WindowMatrix> matrix =
      options.uses_wgmma() ? AsWindowMatrix(a) : std::nullopt;
  const auto in_form = [&](GemmForm form) {
    GemmProblem problem = ProblemOf(matmul, form);
    if (matrix) problem.patches = PatchesOf(matrix->windows, form);
    return GemmChoice{form, ChooseSplitK(problem, around, options)};
  };
  if (HasByteOperands(matmul)) return in_form(matmul.matmul().e4m3 ? kFp8 : kInt8);
  const DType dtype = options.Narrowed(matmul.operands[0]->dtype());
  if (!options.Splits(dtype)) return in_form(IsHalf(dtype) ? k16Bit : kTf32);
  if (matrix) return in_form(kSplitTf32);
  if (!options.uses_wgmma() || MeasureMatMul(matmul).k.constant() > kLongestSplitTf32)
    return in_form(kSplitFp16);
  if (options.fp32_parts != Fp32Parts::kAuto)
    return in_form(options.fp32_parts == Fp32Parts::kTf32 ? kSplitTf32 : kSplitFp16);
  return std::ranges::min(in_form(kSplitTf32), in_form(kSplitFp16), {},
                          [](const GemmChoice& choice) { return choice.split_k.time_us; });
}

}  // namespace opf
