#include "codegen/scalar/byte_results.h"

#include <bit>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace opf {
namespace {

bool Computes(const Instruction& instruction, Op op) {
  return instruction.kind == Instruction::Kind::kCompute && instruction.op == op &&
         instruction.dtype == DType::kF32;
}

std::optional<double> FloatLiteral(const Instruction& instruction) {
  if (instruction.kind != Instruction::Kind::kLiteral) return std::nullopt;
  return std::bit_cast<double>(instruction.number);
}

// The `x` of op(x, limit).
std::optional<Scalar> Limited(const ScalarProgram& program, Scalar scalar, Op op, double limit) {
  const Instruction& own = program[scalar];
  const bool is_relu = op == Op::kMax && limit == 0 && Computes(own, Op::kRelu);
  if (is_relu || (Computes(own, op) && FloatLiteral(program[own.operands[1]]) == limit))
    return own.operands[0];
  return std::nullopt;
}

bool IsSmallInteger(const ScalarProgram& program, Scalar scalar) {
  const Instruction& own = program[scalar];
  if (const std::optional<double> number = FloatLiteral(own))
    return std::abs(*number) <= 255 && *number == std::round(*number);
  return Computes(own, Op::kCast) && IsByte(program[own.operands[0]].dtype);
}

}  // namespace

std::optional<ByteRounding> AsByteRounding(const ScalarProgram& program, Scalar scalar) {
  const Instruction& own = program[scalar];
  if (own.kind != Instruction::Kind::kCompute) return std::nullopt;
  if (own.op == Op::kToE4m3) return ByteRounding{"ToE4m3Pair", own.operands[0]};
  if (own.op != Op::kCast || !IsByte(own.dtype)) return std::nullopt;
  const double lowest = IsSigned(own.dtype) ? -128 : 0;
  std::optional<Scalar> steps = Limited(program, own.operands[0], Op::kMin, lowest + 255);
  if (steps) steps = Limited(program, *steps, Op::kMax, lowest);
  if (!steps) return std::nullopt;
  std::optional<Scalar> zero_point;
  if (const Instruction& sum = program[*steps];
      Computes(sum, Op::kAdd) && IsSmallInteger(program, sum.operands[1])) {
    steps = sum.operands[0];
    zero_point = sum.operands[1];
  }
  if (!Computes(program[*steps], Op::kRound)) return std::nullopt;
  const Scalar x = program[*steps].operands[0];
  const bool takes_relu = !zero_point && Computes(program[x], Op::kRelu);
  return ByteRounding{absl::StrCat("QuantizePair<", own.dtype, ", ", takes_relu, ">"),
                      takes_relu ? program[x].operands[0] : x, zero_point};
}

}  // namespace opf
