#include "codegen/scalar/roofline.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

int InstructionCost(const Instruction& instruction) {
  using Kind = Instruction::Kind;
  switch (instruction.kind) {
    case Kind::kVariable:
    case Kind::kLiteral: return 0;
    case Kind::kCompute: return Info(instruction.op).cost;
    case Kind::kCall: return 2;
    case Kind::kRowReduce: return 20;
    case Kind::kCheckedIndex: return 4;
    default: return 1;  // A vector's lanes share their loads, stores and index arithmetic.
  }
}

// A slice or a gather reads only as much of its operand as it gives.
int64_t BytesMoved(const Region& region) {
  absl::flat_hash_map<const Value*, int64_t> read;
  int64_t bytes = 0;
  for (const Value* output : region.outputs) {
    read[output] = output->type.elements();
    bytes += output->type.bytes();
  }
  for (const Node* node : region.nodes | std::views::reverse) {
    const bool selects = IsView(node->op) || node->op == Op::kTake;
    const int64_t given = read[node->result()];
    // A split GEMM reads its fp32 operands only if their halves will not do.
    const size_t unread = node->op == Op::kSplitFp16Gemm ? 2 : 0;
    for (const Value* operand : std::span(node->operands).subspan(unread)) {
      if (IsPackedConv(*node) && operand == node->operands[1]) continue;
      const int64_t all = operand->type.elements();
      read[operand] = selects ? std::min(all, read[operand] + given) : all;
    }
  }
  for (const Value* input : region.inputs) bytes += read[input] * ByteWidth(input->dtype());
  return bytes;
}

struct Loads {
  int count = 0, bytes = 0;
};

Loads ManyLoads(const ScalarProgram& program, bool per_column_only) {
  constexpr int kFewLoads = 16;
  Loads loads;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind != Instruction::Kind::kLoad || (per_column_only && !load.per_column)) continue;
    ++loads.count;
    loads.bytes += ByteWidth(load.dtype);
  }
  return loads.count > kFewLoads ? loads : Loads{};
}

}  // namespace

Work CountWork(const ScalarProgram& program) {
  const std::vector<bool> live = program.Live();
  Work work;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    if (!live[scalar]) continue;
    (program[scalar].per_column ? work.per_column : work.per_row) +=
        InstructionCost(program[scalar]);
  }
  return work;
}

int CountRoundedWork(const ScalarProgram& program) {
  const std::vector<bool> live = program.Live();
  int work = 0;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar)
    work += live[scalar] ? std::min(InstructionCost(program[scalar]), kLongestFastFunction) : 0;
  return work;
}

double LoadLatencyUs(const ScalarProgram& program, const DeviceDescription& device) {
  const Rates& rates = device.rates();
  return rates.launch_us +
         device.CyclesToUs(ManyLoads(program, false).count * rates.repeated_load_cycles);
}

int CountRepeatedLoads(const ScalarProgram& program, bool are_vectors,
                       const DeviceDescription& device) {
  const auto [count, bytes] = ManyLoads(program, /*per_column_only=*/!are_vectors);
  return are_vectors ? bytes - count : count * device.rates().scalar_load_instructions;
}

Cost Traffic(const Region& region, double matmul_rate, const DeviceDescription& device) {
  Cost cost{.bytes = BytesMoved(region)};
  cost.time_us = device.MemoryUs(cost.bytes);
  for (const Node* node : region.nodes) {
    if (IsConv(node->op)) cost.flops += ConvShape::Of(*node).flops();
    if (Info(node->op).kind != OpKind::kContraction || IsConv(node->op)) continue;
    cost.flops += 2 * static_cast<double>(ReductionLength(*node)) *
                  static_cast<double>(node->result()->type.elements());
  }
  cost.arithmetic_us = cost.least_arithmetic_us = cost.flops / matmul_rate;
  return cost;
}

Cost RooflineCost(const Region& region, double matmul_rate, double efficiency,
                  const DeviceDescription& device) {
  Cost cost = Traffic(region, matmul_rate, device);
  cost.time_us = device.rates().launch_us + std::max(cost.time_us, cost.arithmetic_us / efficiency);
  return cost;
}

Cost KernelCost(const Region& region, double instructions, double blocks,
                const DeviceDescription& device) {
  Cost cost = Traffic(region, device.matmul_flops_per_us(DType::kF32, false), device);
  const double issuing_us = instructions / device.instructions_per_us();
  cost.arithmetic_us = std::max(cost.arithmetic_us, issuing_us);
  const double busy_share = std::min(1.0, std::max(blocks, 1.0) / device.multiprocessors);
  cost.time_us =
      device.rates().launch_us +
      std::max(cost.time_us, issuing_us / device.rates().arithmetic_efficiency) / busy_share;
  return cost;
}

}  // namespace opf
