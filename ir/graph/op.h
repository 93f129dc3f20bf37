// The operations of the IR, and their traits.
#pragma once

#include <optional>
#include <span>
#include <string_view>

namespace opf {

enum class Op {
  // Sources and the sink.
  kInput,
  kConstant,
  kDims,  // Integers that are known in terms of symbolic sizes.
  kIota,  // 0, 1, 2, ... in row-major order.
  kSeed,  // One u64 that is new for each run, and from which its random numbers follow.
  kReturn,

  // Elementwise, with NumPy's broadcasting.
  kAdd,
  kSub,
  kMul,
  kDiv,
  kPow,
  kMax,
  kMin,
  kMod,
  kFMod,
  kNeg,
  kAbs,
  kSign,
  kRelu,
  kReciprocal,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh,
  kTanh,
  kAsinh,
  kAcosh,
  kAtanh,
  kErf,
  kSigmoid,
  kGeluTanh,
  kTanhSoftplus,  // Mish's gate.
  kFloor,
  kCeil,
  kRound,
  kBinade,  // The largest power of two that is at most |x|.
  kIsNaN,
  kEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kNot,
  kAnd,
  kOr,
  kXor,
  kBitwiseNot,
  kBitwiseAnd,
  kBitwiseOr,
  kBitwiseXor,
  kShiftLeft,
  kShiftRight,
  kPhilox,  // (counter, key) gives random bits.
  kWhere,
  kToE4m3,    // fp32 to the u8 code of a float8e4m3fn. It saturates.
  kFromE4m3,  // And back.
  kCast,      // Always rounds.
  kConvert,   // Changes the float type that is stored; inside a fusion it need not round.

  // Views: each result element is one operand element, found by an IndexMap.
  kReshape,
  kTranspose,
  kExpand,
  kSlice,
  kWindow,  // Sliding windows over `axes`; the position in the window becomes trailing axes.

  // Other movement.
  kConcat,
  kPad,   // (data, scalar fill)
  kTake,  // (data, i, j, ...) is NumPy's data[i, j, ...]. An index out of range is an error.

  // The data decides where these read or write, and each has a kernel of its own.
  kTopK,     // (data[, candidates]) gives positions on the last axis. See attr::TopK.
  kNonZero,  // (mask) gives [rank, count] coordinates. See attr::NonZero.
  // (boxes, scores, the positions of the scores from the best on) gives, for each batch and class,
  // the boxes that overlap no better one too much, and then -1.
  kSuppress,
  kRoiAlign,  // (images, boxes, the image of each box)
  // (data, rows, updates[, order]) combines, one after another, row i of the matrix `updates` into
  // row `rows[i]` of `data`, taken as a matrix of that width. `order` is a stable sort of `rows`.
  kScatter,
  kScatterAdd,
  kScatterMul,
  kScatterMax,
  kScatterMin,

  // The reduced axes stay, with size 1.
  kReduceSum,
  kReduceProd,
  kReduceMax,
  kReduceMin,
  kMagnitudeBound,  // One fp32 number that no magnitude of the operand exceeds, or NaN if any is.
  kExtremes,  // The least and the largest element of an fp32 operand, as [2], or NaN if any is.

  // (a, b[, addend]) is alpha * a @ b + addend, with broadcast batch axes. See HasByteOperands.
  kMatMul,
  // The GEMMs are a @ transpose(b) in fp32 or int32 on tensor cores, for [batch or 1, m, k] and
  // [batch or 1, n, k] with aligned rows. See codegen/matmul/split_fp32.h for the split ones.
  kGemm,           // (a, b[, the number of the matrix of b for each of a, as i32])
  kSplitFp16Gemm,  // (a, b, a's halves, b's halves, a's units, b's units)
  kSplitTf32Gemm,  // (a, b, b's low parts, range), where b is to be multiplied by range[0].
  kPartsGemm,      // (an image with its channels last, b). See attr::Parts.
  // (a, b, a's RowStatistics[, the sum of each row of b]) first standardizes the rows of a.
  kNormedGemm,
  // (a[, the moments of each run of a row]) is a mean and a scale for each row. Only that
  // GEMM's kernel computes them.
  kRowStatistics,
  // (words, scales, zero points) is (codes - zero points) * scales, in every run. Each row of u32
  // words packs k codes, in the order of CodeShift. The other two are scalars, or [n, blocks].
  kUnpack,
  kPackedMatMul,  // (a, words, scales, zero points) is a @ transpose(that) in fp32.
  // (image, weights), channels first, with no bias. See ConvShape. Further operands follow from the
  // weights, and are what tensor cores read; the result is then fp32. See
  // codegen/conv/patch_layout.h.
  kConv,
  kConvTranspose,

  kBitCast,    // The same bytes as another type. It shares their buffer, and joins no kernel.
  kLoop,       // A body that runs many times. See attr::Loop.
  kComposite,  // An ONNX operator kept by name, with a body of primitives.
  kFusion,     // A body that one kernel or library call computes.
  kOpaque,     // An ONNX operator that survives `optimize` but cannot run.
};

enum class OpKind {
  kSource,
  kElementwise,
  kView,
  kMovement,
  kIndexing,
  kReduce,
  kBound,
  kContraction,
  kOther
};

// The element types that an elementwise op takes.
enum class Domain { kAny, kNumber, kFloat, kInteger, kBool };

struct OpInfo {
  Op op;
  std::string_view name;  // Also the name of its function in generated kernels.
  OpKind kind;
  int arity = 0;  // Of an elementwise op.
  Domain domain = Domain::kAny;
  int cost = 1;  // GPU instructions for one element, roughly.
  bool commutative = false;
  bool predicate = false;  // Gives bool.
  bool onnx = false;       // ONNX has an operator of this name and meaning, with no attributes.
};

std::span<const OpInfo> AllOps();
const OpInfo& Info(Op op);
inline bool IsElementwise(Op op) { return Info(op).kind == OpKind::kElementwise; }
inline bool IsView(Op op) { return Info(op).kind == OpKind::kView; }
inline bool IsReduce(Op op) { return Info(op).kind == OpKind::kReduce; }

inline bool IsBound(Op op) { return Info(op).kind == OpKind::kBound; }

inline bool IsGemm(Op op) {
  return op == Op::kGemm || op == Op::kSplitFp16Gemm || op == Op::kSplitTf32Gemm ||
         op == Op::kPartsGemm || op == Op::kNormedGemm;
}

// A scatter leaves out an update for this row.
inline constexpr int kNoRow = -1;

inline bool IsScatter(Op op) { return op >= Op::kScatter && op <= Op::kScatterMin; }

// The elementwise op with which a reduction, or a scatter that does not replace, combines two
// values.
Op Combiner(Op reduce);

}  // namespace opf
