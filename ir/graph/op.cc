#include "ir/graph/op.h"

#include <array>

#include "support/error.h"

namespace opf {
namespace {

enum Trait { kPlain = 0, kOnnx = 1, kCommutes = 2, kPredicate = 4 };

constexpr OpInfo Elementwise(Op op, std::string_view name, int arity, Domain domain, int cost,
                             int traits) {
  return {op,
          name,
          OpKind::kElementwise,
          arity,
          domain,
          cost,
          (traits & kCommutes) != 0,
          (traits & kPredicate) != 0,
          (traits & kOnnx) != 0};
}

constexpr OpInfo Function(Op op, std::string_view name, int cost, int traits = kOnnx) {
  return Elementwise(op, name, 1, Domain::kFloat, cost, traits);
}

constexpr OpInfo Binary(Op op, std::string_view name, Domain domain, int traits, int cost = 1) {
  return Elementwise(op, name, 2, domain, cost, traits);
}

using enum Op;
using enum Domain;

constexpr auto kOps = std::to_array<OpInfo>({
    {kInput, "Input", OpKind::kSource},
    {kConstant, "Constant", OpKind::kSource},
    {kDims, "Dims", OpKind::kSource},
    {kIota, "Iota", OpKind::kSource},
    {kSeed, "Seed", OpKind::kSource},
    {kReturn, "Return", OpKind::kOther},
    Binary(kAdd, "Add", kNumber, kOnnx | kCommutes),
    Binary(kSub, "Sub", kNumber, kOnnx),
    Binary(kMul, "Mul", kNumber, kOnnx | kCommutes),
    Binary(kDiv, "Div", kNumber, kOnnx, 9),
    Binary(kPow, "Pow", kNumber, kPlain, 60),
    Binary(kMax, "Max", kAny, kCommutes),
    Binary(kMin, "Min", kAny, kCommutes),
    Binary(kMod, "Mod", kInteger, kPlain, 30),
    Binary(kFMod, "FMod", kNumber, kPlain, 30),
    Elementwise(kNeg, "Neg", 1, kNumber, 1, kOnnx),
    Elementwise(kAbs, "Abs", 1, kNumber, 1, kOnnx),
    Elementwise(kSign, "Sign", 1, kNumber, 3, kOnnx),
    Elementwise(kRelu, "Relu", 1, kNumber, 1, kOnnx),
    Function(kReciprocal, "Reciprocal", 7),
    Function(kSqrt, "Sqrt", 7),
    Function(kExp, "Exp", 8),
    Function(kExpm1, "Expm1", 20, kPlain),
    Function(kLog, "Log", 20),
    Function(kLog1p, "Log1p", 25, kPlain),
    Function(kSin, "Sin", 25),
    Function(kCos, "Cos", 25),
    Function(kTan, "Tan", 30),
    Function(kAsin, "Asin", 25),
    Function(kAcos, "Acos", 25),
    Function(kAtan, "Atan", 25),
    Function(kSinh, "Sinh", 25),
    Function(kCosh, "Cosh", 15),
    Function(kTanh, "Tanh", 15),
    Function(kAsinh, "Asinh", 45),
    Function(kAcosh, "Acosh", 45),
    Function(kAtanh, "Atanh", 35),
    Function(kErf, "Erf", 22),
    Function(kSigmoid, "Sigmoid", 12),
    Function(kGeluTanh, "GeluTanh", 17, kPlain),
    Function(kTanhSoftplus, "TanhSoftplus", 16, kPlain),
    Function(kFloor, "Floor", 1),
    Function(kCeil, "Ceil", 1),
    Function(kRound, "Round", 1),
    Function(kBinade, "Binade", 10, kPlain),
    Function(kIsNaN, "IsNaN", 1, kOnnx | kPredicate),
    Binary(kEqual, "Equal", kAny, kOnnx | kCommutes | kPredicate),
    Binary(kLess, "Less", kNumber, kOnnx | kPredicate),
    Binary(kLessOrEqual, "LessOrEqual", kNumber, kOnnx | kPredicate),
    Binary(kGreater, "Greater", kNumber, kOnnx | kPredicate),
    Binary(kGreaterOrEqual, "GreaterOrEqual", kNumber, kOnnx | kPredicate),
    Elementwise(kNot, "Not", 1, kBool, 1, kOnnx),
    Binary(kAnd, "And", kBool, kOnnx | kCommutes),
    Binary(kOr, "Or", kBool, kOnnx | kCommutes),
    Binary(kXor, "Xor", kBool, kOnnx | kCommutes),
    Elementwise(kBitwiseNot, "BitwiseNot", 1, kInteger, 1, kOnnx),
    Binary(kBitwiseAnd, "BitwiseAnd", kInteger, kOnnx | kCommutes),
    Binary(kBitwiseOr, "BitwiseOr", kInteger, kOnnx | kCommutes),
    Binary(kBitwiseXor, "BitwiseXor", kInteger, kOnnx | kCommutes),
    Binary(kShiftLeft, "ShiftLeft", kInteger, kPlain),
    Binary(kShiftRight, "ShiftRight", kInteger, kPlain),
    Binary(kPhilox, "Philox", kInteger, kPlain, 60),
    Elementwise(kWhere, "Where", 3, kAny, 1, kOnnx),
    Function(kToE4m3, "ToE4m3", 1, kPlain),
    Elementwise(kFromE4m3, "FromE4m3", 1, kInteger, 2, kPlain),
    Elementwise(kCast, "Cast", 1, kAny, 1, kPlain),
    Function(kConvert, "Convert", 1, kPlain),
    {kReshape, "Reshape", OpKind::kView},
    {kTranspose, "Transpose", OpKind::kView},
    {kExpand, "Expand", OpKind::kView},
    {kSlice, "Slice", OpKind::kView},
    {kWindow, "Window", OpKind::kView},
    {kConcat, "Concat", OpKind::kMovement},
    {kPad, "Pad", OpKind::kMovement},
    {kTake, "Take", OpKind::kMovement},
    {kTopK, "TopK", OpKind::kIndexing},
    {kNonZero, "NonZero", OpKind::kIndexing},
    {kSuppress, "Suppress", OpKind::kIndexing},
    {kRoiAlign, "RoiAlign", OpKind::kIndexing},
    {kScatter, "Scatter", OpKind::kIndexing},
    {kScatterAdd, "ScatterAdd", OpKind::kIndexing},
    {kScatterMul, "ScatterMul", OpKind::kIndexing},
    {kScatterMax, "ScatterMax", OpKind::kIndexing},
    {kScatterMin, "ScatterMin", OpKind::kIndexing},
    {kReduceSum, "ReduceSum", OpKind::kReduce},
    {kReduceProd, "ReduceProd", OpKind::kReduce},
    {kReduceMax, "ReduceMax", OpKind::kReduce},
    {kReduceMin, "ReduceMin", OpKind::kReduce},
    {kMagnitudeBound, "MagnitudeBound", OpKind::kBound},
    {kExtremes, "Extremes", OpKind::kBound},
    {kMatMul, "MatMul", OpKind::kContraction},
    {kGemm, "Gemm", OpKind::kContraction},
    {kSplitFp16Gemm, "SplitFp16Gemm", OpKind::kContraction},
    {kSplitTf32Gemm, "SplitTf32Gemm", OpKind::kContraction},
    {kPartsGemm, "PartsGemm", OpKind::kContraction},
    {kNormedGemm, "NormedGemm", OpKind::kContraction},
    {kRowStatistics, "RowStatistics", OpKind::kOther},
    {kUnpack, "Unpack", OpKind::kMovement},
    {kPackedMatMul, "PackedMatMul", OpKind::kContraction},
    {kConv, "Conv", OpKind::kContraction},
    {kConvTranspose, "ConvTranspose", OpKind::kContraction},
    {kBitCast, "BitCast", OpKind::kOther},
    {kLoop, "Loop", OpKind::kOther},
    {kComposite, "Composite", OpKind::kOther},
    {kFusion, "Fusion", OpKind::kOther},
    {kOpaque, "Opaque", OpKind::kOther},
});

constexpr bool InEnumOrder() {
  for (size_t i = 0; i < kOps.size(); ++i) {
    if (kOps[i].op != static_cast<Op>(i)) return false;
  }
  return kOps.back().op == kOpaque;
}
static_assert(InEnumOrder());

}  // namespace

std::span<const OpInfo> AllOps() { return kOps; }

const OpInfo& Info(Op op) { return kOps[static_cast<size_t>(op)]; }

Op Combiner(Op reduce) {
  switch (reduce) {
    case kScatterAdd:
    case kReduceSum: return kAdd;
    case kScatterMul:
    case kReduceProd: return kMul;
    case kScatterMax:
    case kReduceMax: return kMax;
    case kScatterMin:
    case kReduceMin: return kMin;
    default: throw InternalError(Info(reduce).name, " is not a reduction");
  }
}

}  // namespace opf
