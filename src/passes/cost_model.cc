#include "passes/cost_model.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "passes/scalarize.h"
#include "passes/tile_conv.h"

namespace opf {
namespace {

constexpr double kLaunchUs = 2;
// The shares of the datasheet's rates that good kernels reach.
constexpr double kMemoryEfficiency = 0.88;
constexpr double kArithmeticEfficiency = 0.72;

int InstructionCost(const Instruction& instruction) {
  using Kind = Instruction::Kind;
  switch (instruction.kind) {
    case Kind::kVariable:
    case Kind::kLiteral: return 0;
    case Kind::kCompute: return Info(instruction.op).cost;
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
    // A split product reads its fp32 operands only if their halves will not do.
    const size_t unread = SplitsIntoHalves(*node) ? 2 : 0;
    for (const Value* operand : std::span(node->operands).subspan(unread)) {
      if (IsTileConv(*node) && operand == node->operands[1]) continue;
      const int64_t all = operand->type.elements();
      read[operand] = selects ? std::min(all, read[operand] + given) : all;
    }
  }
  for (const Value* input : region.inputs) bytes += read[input] * ByteWidth(input->dtype());
  return bytes;
}

Cost Bytes(const Region& region, const DeviceDescription& device) {
  Cost cost{.bytes = BytesMoved(region)};
  cost.time_us = static_cast<double>(cost.bytes) / (device.bytes_per_us * kMemoryEfficiency);
  for (const Node* node : region.nodes) {
    if (IsConv(node->op)) cost.flops += ConvShape::Of(*node).flops();
    if (node->op != Op::kMatMul && node->op != Op::kSplitMatMul) continue;
    cost.flops += 2 * static_cast<double>(ReductionLength(*node)) *
                  static_cast<double>(node->result()->type.elements());
  }
  return cost;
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

int CountRepeatedLoads(const ScalarProgram& program, bool are_vectors) {
  constexpr int kFewLoads = 16;
  // L1 takes a warp's load in the time of this many instructions, or more if it is wide.
  constexpr int kScalarLoad = 7;
  int loads = 0;
  int bytes = 0;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    if (load.kind != Instruction::Kind::kLoad || (!are_vectors && !load.per_column)) continue;
    ++loads;
    bytes += ByteWidth(load.dtype);
  }
  if (loads <= kFewLoads) return 0;
  return are_vectors ? bytes - loads : loads * kScalarLoad;
}

double StreamingUs(int64_t bytes, const DeviceDescription& device) {
  return kLaunchUs + static_cast<double>(bytes) / (device.bytes_per_us * kMemoryEfficiency);
}

Cost KernelCost(const Region& region, double instructions, double blocks,
                const DeviceDescription& device) {
  Cost cost = Bytes(region, device);
  const double arithmetic_us =
      instructions / (device.instructions_per_us() * kArithmeticEfficiency);
  const double busy_share = std::min(1.0, std::max(blocks, 1.0) / device.multiprocessors);
  cost.time_us = kLaunchUs + std::max(cost.time_us, arithmetic_us) / busy_share;
  return cost;
}

Cost LibraryCost(const Region& region, DType operands, bool tf32, const DeviceDescription& device) {
  Cost cost = Bytes(region, device);
  // cuDNN's tensor cores want channels last, so it transposes the input and the result.
  if (IsConv(region.nodes.back()->op) && (tf32 || IsHalf(operands))) cost.time_us *= 3;
  const double rate = device.product_flops_per_us(operands, tf32) * kArithmeticEfficiency;
  cost.time_us = kLaunchUs + std::max(cost.time_us, cost.flops / rate);
  return cost;
}

Cost ConvCost(const Region& region, double tiles_us, const DeviceDescription& device) {
  Cost cost = Bytes(region, device);
  cost.time_us = kLaunchUs + std::max(cost.time_us, tiles_us);
  return cost;
}

Cost AttentionCost(const Region& region, DType operands, const PassOptions& options) {
  // The softmax takes about as long as the products, and mma.sync is slower than wgmma.
  constexpr double kEfficiency = 0.45;
  Cost cost = Bytes(region, options.device);
  const double rate = options.device.product_flops_per_us(operands, true) * kEfficiency /
                      (options.Splits(operands) ? 3 : 1);
  cost.time_us = kLaunchUs + std::max(cost.time_us, cost.flops / rate);
  return cost;
}

Cost TileCost(const Region& region, const TileSchedule& schedule, int64_t instructions,
              const DeviceDescription& device) {
  Cost cost = Bytes(region, device);
  const double rate = device.product_flops_per_us(schedule.operands[0].dtype, true) *
                      kArithmeticEfficiency / (schedule.is_split() || schedule.has_parts() ? 3 : 1);
  const double epilogue_us = static_cast<double>(instructions * schedule.sums->type.elements()) /
                             (device.instructions_per_us() * kArithmeticEfficiency);
  // About half of an epilogue overlaps with products.
  cost.time_us = kLaunchUs + std::max(cost.time_us, cost.flops / rate + epilogue_us / 2);
  return cost;
}

}  // namespace opf
