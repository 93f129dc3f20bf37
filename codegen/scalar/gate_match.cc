#include "codegen/scalar/gate_match.h"

#include <array>
#include <bit>
#include <cmath>

namespace opf {
namespace {

bool ComputesFloat(const Instruction& instruction, Op op) {
  return instruction.kind == Instruction::Kind::kCompute && instruction.op == op &&
         Widened(instruction.dtype) == DType::kF32;
}

std::optional<double> FiniteNumber(const Instruction& instruction) {
  const auto number = std::bit_cast<double>(instruction.number);
  return instruction.kind == Instruction::Kind::kLiteral && std::isfinite(number)
             ? std::optional(number)
             : std::nullopt;
}

// The second operand of `op`, if that is a number.
std::optional<double> NumberOf(const ScalarProgram& program, Scalar scalar, Op op) {
  const Instruction& own = program[scalar];
  return ComputesFloat(own, op) ? FiniteNumber(program[own.operands[1]]) : std::nullopt;
}

std::optional<GeluMatch> AsErfPlusOne(const ScalarProgram& program, Scalar scalar) {
  if (NumberOf(program, scalar, Op::kAdd) != 1) return std::nullopt;
  const Instruction& erf = program[program[scalar].operands[0]];
  if (!ComputesFloat(erf, Op::kErf)) return std::nullopt;
  const Scalar scaled = erf.operands[0];
  const double scale = NumberOf(program, scaled, Op::kMul)
                           .value_or(1 / NumberOf(program, scaled, Op::kDiv).value_or(HUGE_VAL));
  return scale > 0.5 && scale < 1 ? std::optional(GeluMatch{program[scaled].operands[0], scale})
                                  : std::nullopt;
}

}  // namespace

std::optional<GeluMatch> AsGelu(const ScalarProgram& program, Scalar scalar) {
  const Instruction& outer = program[scalar];
  if (!ComputesFloat(outer, Op::kMul)) return std::nullopt;
  for (const int side : {0, 1}) {
    const Instruction& inner = program[outer.operands[side]];
    if (!ComputesFloat(inner, Op::kMul)) continue;
    const std::array factors = {inner.operands[0], inner.operands[1], outer.operands[1 - side]};
    for (int gate = 0; gate < 3; ++gate) {
      const std::optional<GeluMatch> gelu = AsErfPlusOne(program, factors[gate]);
      const Scalar first = factors[(gate + 1) % 3];
      const Scalar second = factors[(gate + 2) % 3];
      if (gelu && (first == gelu->x || second == gelu->x) &&
          FiniteNumber(program[first == gelu->x ? second : first]) == 0.5)
        return gelu;
    }
  }
  return std::nullopt;
}

std::optional<HardGateMatch> AsHardGate(const ScalarProgram& program, Scalar scalar) {
  const Instruction& product = program[scalar];
  if (!ComputesFloat(product, Op::kMul)) return std::nullopt;
  for (const int side : {0, 1}) {
    const Scalar x = product.operands[side];
    const Scalar gate = product.operands[1 - side];
    if (NumberOf(program, gate, Op::kMin) != 1) continue;
    const Instruction& relu = program[program[gate].operands[0]];
    if (!ComputesFloat(relu, Op::kRelu) || !NumberOf(program, relu.operands[0], Op::kAdd)) continue;
    const Scalar scaled = program[relu.operands[0]].operands[0];
    if (NumberOf(program, scaled, Op::kMul).value_or(0) != 0 && program[scaled].operands[0] == x)
      return HardGateMatch{x, relu.operands[0]};
  }
  return std::nullopt;
}

}  // namespace opf
