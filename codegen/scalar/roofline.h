// Predicted times: a launch, plus the longer of moving the bytes and doing the arithmetic.
#pragma once

#include "ir/plan/plan.h"
#include "ir/target/device_description.h"
#include "codegen/attention/schedule.h"
#include "passes/fusion/region.h"
#include "codegen/scalar/scalar_program.h"
#include "codegen/conv/schedule.h"
#include "codegen/matmul/schedule.h"

namespace opf {

inline constexpr double kLaunchUs = 2;

// GPU instructions for one run of a scalar program.
struct Work {
  int per_column = 0;
  int per_row = 0;  // All of it, in a program that has no columns.
};
Work CountWork(const ScalarProgram& program);
// What the loads of a program add to that, where it reads many values for each that it gives. They
// are too many for a row kernel to take as vectors.
int CountRepeatedLoads(const ScalarProgram& program, bool are_vectors);

// Of a kernel that only moves these bytes.
double StreamingUs(int64_t bytes, const DeviceDescription& device);

// `blocks` is how many parts the work can be spread into.
Cost KernelCost(const Region& region, double instructions, double blocks,
                const DeviceDescription& device);
Cost LibraryCost(const Region& region, DType operands, bool tf32, const DeviceDescription& device);
Cost ConvCost(const Region& region, const ConvSchedule& schedule, const DeviceDescription& device);
Cost AttentionCost(const Region& region, const AttentionSchedule& schedule,
                   const PassOptions& options);
struct AttentionSizes {
  int64_t heads, queries, keys, depth, width;
};
// By not reading the tiles that a causal mask hides.
double SavedBySkippingUs(const AttentionSizes& sizes, DType dtype, const PassOptions& options);
// The epilogue takes `instructions` for each sum.
Cost TileCost(const Region& region, const TileSchedule& schedule, int64_t instructions,
              const DeviceDescription& device);

}  // namespace opf
