#include "codegen/scalar/roofline.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "codegen/scalar/scalarize.h"

namespace opf {
namespace {

// The shares of the datasheet's rates that good kernels reach.
constexpr double kMemoryEfficiency = 0.88;
constexpr double kArithmeticEfficiency = 0.72;
// The softmax takes about as long as the products, and mma.sync is slower than wgmma.
constexpr double kAttentionEfficiency = 0.45;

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

// `product_rate` is the most operations of its products that the device does in a microsecond.
Cost Bytes(const Region& region, double product_rate, const DeviceDescription& device) {
  Cost cost{.bytes = BytesMoved(region)};
  cost.time_us = static_cast<double>(cost.bytes) / (device.bytes_per_us * kMemoryEfficiency);
  for (const Node* node : region.nodes) {
    if (IsConv(node->op)) cost.flops += ConvShape::Of(*node).flops();
    if (node->op != Op::kMatMul && node->op != Op::kSplitMatMul) continue;
    cost.flops += 2 * static_cast<double>(ReductionLength(*node)) *
                  static_cast<double>(node->result()->type.elements());
  }
  cost.arithmetic_us = cost.least_arithmetic_us = cost.flops / product_rate;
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
  Cost cost = Bytes(region, device.product_flops_per_us(DType::kF32, false), device);
  cost.arithmetic_us = std::max(cost.arithmetic_us, instructions / device.instructions_per_us());
  const double arithmetic_us =
      instructions / (device.instructions_per_us() * kArithmeticEfficiency);
  const double busy_share = std::min(1.0, std::max(blocks, 1.0) / device.multiprocessors);
  cost.time_us = kLaunchUs + std::max(cost.time_us, arithmetic_us) / busy_share;
  return cost;
}

Cost LibraryCost(const Region& region, DType operands, bool tf32, const DeviceDescription& device) {
  const double peak = device.product_flops_per_us(operands, tf32);
  Cost cost = Bytes(region, peak, device);
  // cuDNN's tensor cores want channels last, so it transposes the input and the result.
  if (IsConv(region.nodes.back()->op) && (tf32 || IsHalf(operands))) cost.time_us *= 3;
  const double rate = peak * kArithmeticEfficiency;
  cost.time_us = kLaunchUs + std::max(cost.time_us, cost.flops / rate);
  return cost;
}

Cost ConvCost(const Region& region, const ConvSchedule& schedule, const DeviceDescription& device) {
  const PatchLayout& layout = schedule.problem.layout;
  const double peak = device.product_flops_per_us(layout.dtype, true) / (layout.is_split ? 3 : 1);
  Cost cost = Bytes(region, peak, device);
  cost.time_us = kLaunchUs + std::max(cost.time_us, schedule.tilings[0].time_us);
  return cost;
}

Cost AttentionCost(const Region& region, const AttentionSchedule& schedule,
                   const PassOptions& options) {
  const double peak = options.device.product_flops_per_us(schedule.dtype, true);
  const int products = options.Splits(schedule.dtype) ? 3 : 1;
  Cost cost = Bytes(region, peak / products, options.device);
  // Masks may let it skip any number of tiles.
  if (schedule.span[3] != nullptr) cost.least_arithmetic_us = 0;
  const double rate = peak * kAttentionEfficiency / products;
  cost.time_us = kLaunchUs + std::max(cost.time_us, cost.flops / rate);
  return cost;
}

double SavedBySkippingUs(const AttentionSizes& sizes, DType dtype, const PassOptions& options) {
  constexpr int64_t kTile = 128;
  const int64_t down = CeilDiv(sizes.queries, kTile);
  const auto hidden_tiles = static_cast<double>(sizes.heads * down * (down - 1) / 2);
  // The first wave of blocks takes as long as its longest one.
  const double share = std::max(1 - static_cast<double>(options.device.multiprocessors) /
                                        static_cast<double>(sizes.heads * down),
                                0.0);
  const double rate = options.device.product_flops_per_us(dtype, true) * kAttentionEfficiency /
                      (options.Splits(dtype) ? 3 : 1);
  return hidden_tiles * share *
         static_cast<double>(2 * kTile * kTile * (sizes.depth + sizes.width)) / rate;
}

Cost TileCost(const Region& region, const TileSchedule& schedule, int64_t instructions,
              const DeviceDescription& device) {
  const double peak = device.product_flops_per_us(schedule.operands[0].dtype, true);
  const int products = schedule.is_split() || schedule.has_parts() ? 3 : 1;
  Cost cost = Bytes(region, peak / products, device);
  const double rate = peak * kArithmeticEfficiency / products;
  const double epilogue_us = static_cast<double>(instructions * schedule.sums->type.elements()) /
                             (device.instructions_per_us() * kArithmeticEfficiency);
  cost.arithmetic_us = std::max(cost.arithmetic_us, epilogue_us * kArithmeticEfficiency);
  // About half of an epilogue overlaps with products.
  cost.time_us = kLaunchUs + std::max(cost.time_us, cost.flops / rate + epilogue_us / 2);
  return cost;
}

}  // namespace opf
