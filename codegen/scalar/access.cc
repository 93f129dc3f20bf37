#include "codegen/scalar/access.h"

#include <algorithm>

namespace opf {
namespace {

// The load that gives a gather its index. Neighbours in such a table seldom point far apart.
const Instruction* TableBehind(const ScalarProgram& program, Scalar index) {
  if (program[index].kind != Instruction::Kind::kCheckedIndex) return nullptr;
  const Instruction* source = &program[program[index].operands[0]];
  if (source->kind == Instruction::Kind::kCompute && source->op == Op::kCast)
    source = &program[source->operands[0]];
  return source->kind == Instruction::Kind::kLoad ? source : nullptr;
}

}  // namespace

std::vector<const Instruction*> LargeLoads(const Region& region, const ScalarProgram& program,
                                           int64_t domain) {
  int64_t largest = 0;
  for (const Value* input : region.inputs) largest = std::max(largest, input->type.elements());
  std::vector<const Instruction*> loads;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind != Instruction::Kind::kLoad) continue;
    const int64_t elements = region.inputs[load.number]->type.elements();
    if (elements * 4 > std::min(largest, domain)) loads.push_back(&load);
  }
  return loads;
}

int64_t LoadedBytes(const std::vector<const Instruction*>& loads) {
  int64_t bytes = 0;
  for (const Instruction* load : loads) bytes += ByteWidth(load->dtype);
  return bytes;
}

int64_t LoadedBytes(const ScalarProgram& program) {
  int64_t bytes = 0;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    if (program[scalar].kind == Instruction::Kind::kLoad) bytes += ByteWidth(program[scalar].dtype);
  }
  return bytes;
}

std::optional<Digit> AsDigit(const ScalarProgram& program, Scalar scalar) {
  const Instruction& instruction = program[scalar];
  if (instruction.kind == Instruction::Kind::kVariable) return Digit{scalar, 1, 0};
  const Index::Terms& terms = instruction.index.terms;
  if (terms.size() != 1 || terms[0].second != 1) return std::nullopt;
  std::optional<Digit> digit = AsDigit(program, terms[0].first);
  if (!digit || digit->count != 0) return std::nullopt;
  (instruction.kind == Instruction::Kind::kQuotient ? digit->divisor : digit->count) =
      instruction.number;
  return digit;
}

std::optional<Digit> FastestDigit(const ScalarProgram& program, const Instruction& load) {
  std::optional<Digit> fastest;
  int64_t smallest_stride = kMinCoalescedRun;
  for (const auto& [scalar, stride] : load.index.terms) {
    const Instruction* table = TableBehind(program, scalar);
    const std::optional<Digit> digit =
        table != nullptr ? FastestDigit(program, *table) : AsDigit(program, scalar);
    if (!digit || std::abs(stride) > smallest_stride) continue;
    // On a tie, as in overlapping windows, the kernel's own variable wins.
    if (std::abs(stride) == smallest_stride && program[digit->variable].per_column) continue;
    smallest_stride = std::abs(stride);
    fastest = digit;
  }
  return fastest;
}

}  // namespace opf
