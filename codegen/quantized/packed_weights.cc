#include "codegen/quantized/packed_weights.h"

#include <algorithm>
#include <cmath>

#include "codegen/scalar/integer_ranges.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

constexpr int kMostMoves = 24;
constexpr int64_t kWordBits = 32;

bool IsMove(const Node& node) {
  return IsView(node.op) || node.op == Op::kConcat || node.op == Op::kTake;
}

bool IsConversion(const Node& node) { return node.op == Op::kCast || node.op == Op::kConvert; }

Value* BeforeMoves(Value* value) {
  while (IsView(value->producer->op) || IsConversion(*value->producer)) {
    if (BitWidth(value->producer->operands[0]->dtype()) > BitWidth(value->dtype())) break;
    value = value->producer->operands[0];
  }
  return value;
}

// The narrowest float type that holds `value`, as far as its source tells.
DType StoredType(Value* value) {
  const DType source = BeforeMoves(value)->dtype();
  if (IsHalf(source)) return source;
  return ByteWidth(source) == 1 ? DType::kF16 : DType::kF32;
}

// The weights are (codes - zero_points) * scales, element by element.
struct Planes {
  Expr codes, zero_points, scales;  // u8, fp32 and fp32.
  struct Format {
    int64_t bits;
    DType zero_type, scale_type;
    std::optional<double> common_zero;

    bool operator==(const Format&) const = default;
  } format;
};

std::optional<Planes> PlanesOfProduct(Expr steps, Expr scales, const Shape& shape) {
  Builder& builder = steps.builder();
  const bool has_zero = steps->producer->op == Op::kSub;
  const Node& cast = *(has_zero ? steps->producer->operands[0] : steps)->producer;
  if (cast.op != Op::kCast || cast.result()->shape() != shape || steps.dtype() != DType::kF32 ||
      !IsInteger(cast.operands[0]->dtype()) || ByteWidth(cast.operands[0]->dtype()) != 1)
    return std::nullopt;
  const Expr codes = builder.Wrap(cast.operands[0]);
  const bool is_signed = IsSigned(codes.dtype());
  const auto [low, high] = RangeOfIntegers(codes);
  const int64_t bits = low >= -8 && high < (is_signed ? 8 : 16) ? 4 : 8;
  const double offset = is_signed ? std::exp2(bits - 1) : 0;
  const Expr zero = has_zero ? builder.Wrap(steps->producer->operands[1]) : steps.Literal(0);
  Planes::Format format{bits, StoredType(zero), StoredType(scales)};
  if (IsLiteral(zero)) format.common_zero = zero->constant()->At<double>(0) + offset;
  if (const Value* source = BeforeMoves(zero); IsInteger(source->dtype())) {
    const auto [least, most] = RangeOfIntegers(source);
    if (least + offset >= 0 && most + offset < std::exp2(bits)) format.zero_type = DType::kU8;
  }
  // The sum must stay exact.
  if (is_signed && IsFloat(BeforeMoves(zero)->dtype())) format.zero_type = DType::kF32;
  return Planes{Cast(Cast(codes, DType::kI32) + offset, DType::kU8), Expand(zero + offset, shape),
                Expand(scales, shape), format};
}

std::optional<Planes> PlanesOf(Expr weights, int moves) {
  Builder& builder = weights.builder();
  const Node& node = *weights->producer;
  const auto operand = [&](size_t i) { return builder.Wrap(node.operands[i]); };
  if (moves == 0) return std::nullopt;
  if (IsConversion(node) && IsFloat(weights.dtype())) return PlanesOf(operand(0), moves - 1);
  if (node.op == Op::kMul) {
    const std::optional<Planes> planes = PlanesOfProduct(operand(0), operand(1), weights.shape());
    return planes ? planes : PlanesOfProduct(operand(1), operand(0), weights.shape());
  }
  if (!IsMove(node)) return std::nullopt;
  std::vector<Planes> parts;
  for (size_t i = 0; i < (node.op == Op::kConcat ? node.operands.size() : 1); ++i) {
    const std::optional<Planes> part = PlanesOf(operand(i), moves - 1);
    if (!part || (i > 0 && part->format != parts[0].format)) return std::nullopt;
    parts.push_back(*part);
  }
  const auto moved = [&](Expr Planes::* plane) {
    std::vector<Value*> operands = node.operands;
    for (size_t i = 0; i < parts.size(); ++i) operands[i] = parts[i].*plane;
    return builder.Emit(node.op, operands, node.attributes,
                        {operands[0]->dtype(), weights.shape()});
  };
  return Planes{moved(&Planes::codes), moved(&Planes::zero_points), moved(&Planes::scales),
                parts[0].format};
}

// Whether no element of a row's run of `block` is read from another place than the run's first.
bool IsConstantInBlocks(const Value* plane, int64_t block) {
  const Walked behind = WalkProducers(plane, 2 * kMostMoves, [](const Node& node) {
    return FollowIf(IsMove(node) || IsElementwise(node.op));
  });
  if (behind.followed.empty()) return false;
  const Region region =
      Region::Of({behind.followed.begin(), behind.followed.end()}, Region::Literals::kInside);
  ScalarProgram program;
  const Index first =
      program.Variable("block", plane->type.elements() / block, Varies::kWithinBlock) * block;
  const Index within = program.Variable("within", block, Varies::kPerColumn);
  const Scalar value = ScalarizeValues(region, {{plane, first + within}}, program)[0];
  return !program.refusal() && !program[value].per_column;
}

}  // namespace

std::optional<PackedWeights> PackWeights(Expr weights) {
  constexpr int64_t kLeastBlock = 16;
  const std::optional<Planes> planes = PlanesOf(weights, kMostMoves);
  const int64_t k = weights.dim(1).constant();
  if (!planes || k % kLeastBlock != 0) return std::nullopt;
  const auto& [bits, zero_type, scale_type, common_zero] = planes->format;
  const auto has_blocks = [&](int64_t block) {
    return IsConstantInBlocks(planes->scales, block) &&
           (common_zero || IsConstantInBlocks(planes->zero_points, block));
  };
  int64_t block = k;
  if (!has_blocks(block)) {
    for (block = k & -k; block >= kLeastBlock && !has_blocks(block);) block /= 2;
  }
  if (block < kLeastBlock) return std::nullopt;
  const auto of_blocks = [&](Expr plane, DType dtype) {
    return Cast(Slice(plane, 1, 0, k / block, block), dtype);
  };
  Builder& builder = weights.builder();
  const int64_t per_word = kWordBits / bits;
  Ints lanes = Range(0, per_word);
  for (int64_t& lane : lanes) lane = CodeShift(lane, bits);
  const Expr shifts = builder.Constant(Tensor::Of(DType::kU32, {per_word}, lanes));
  const Expr codes =
      Reshape(Cast(planes->codes, DType::kU32), {weights.dim(0), k / per_word, per_word});
  const Expr words = Reduce(Op::kReduceSum, Apply(Op::kShiftLeft, codes, shifts), {2});
  return PackedWeights{Reshape(words, {weights.dim(0), k / per_word}),
                       of_blocks(planes->scales, scale_type),
                       common_zero ? builder.Scalar(DType::kF32, *common_zero)
                                   : of_blocks(planes->zero_points, zero_type)};
}

}  // namespace opf
