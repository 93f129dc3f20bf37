// Predicted times: a launch, plus the longer of moving the bytes and doing the arithmetic.
#pragma once

#include "codegen/scalar/scalar_program.h"
#include "ir/plan/plan.h"
#include "ir/target/device_description.h"
#include "passes/fusion/region.h"

namespace opf {

// GPU instructions for one run of a scalar program.
struct Work {
  int per_column = 0;
  int per_row = 0;  // All of it, in a program that has no columns.
};
Work CountWork(const ScalarProgram& program);
// Where 16 bits are kept, so that functions take their fast forms.
inline constexpr int kLongestFastFunction = 8;
int CountRoundedWork(const ScalarProgram& program);
// What the loads of a program add to that, where it reads many values for each that it gives. They
// are too many for a row kernel to take as vectors.
int CountRepeatedLoads(const ScalarProgram& program, bool are_vectors,
                       const DeviceDescription& device);
// A kernel's least time: with few threads, nothing hides how long each takes for its many loads.
double LoadLatencyUs(const ScalarProgram& program, const DeviceDescription& device);

// The bytes and operations of a region, with the time of the bytes alone. `matmul_rate` is the most
// operations of its contractions that the device does in a microsecond.
Cost Traffic(const Region& region, double matmul_rate, const DeviceDescription& device);
// The same with a launch, and with contractions that reach this share of that rate.
Cost RooflineCost(const Region& region, double matmul_rate, double efficiency,
                  const DeviceDescription& device);
// Without tensor cores. `blocks` is how many parts the work can be spread into.
Cost KernelCost(const Region& region, double instructions, double blocks,
                const DeviceDescription& device);

}  // namespace opf
