// From a scheduled region to candidate launches, the cost model's choice first.
#pragma once

#include <bit>
#include <vector>

#include "codegen/loop/schedule.h"

namespace opf {

std::vector<KernelCall> EmitLoop(const Region& region, const Schedule& schedule,
                                 const PassOptions& options);
std::vector<KernelCall> EmitTransposed(const Region& region, const Schedule& schedule,
                                       const PassOptions& options);
// None if neighbouring rows share no loads.
std::vector<KernelCall> EmitStencils(const Region& region, const Schedule& schedule,
                                     const PassOptions& options);
// None if the matrices are smaller than a tile.
std::vector<KernelCall> EmitStaged(const Region& region, const Schedule& schedule,
                                   const PassOptions& options);
std::vector<KernelCall> EmitRows(const Region& region, const Schedule& schedule,
                                 const PassOptions& options);
std::vector<KernelCall> EmitTiles(const Region& region, const Schedule& schedule,
                                  const PassOptions& options);
std::vector<KernelCall> EmitConv(const Region& region, const Schedule& schedule,
                                 const PassOptions& options);
std::vector<KernelCall> EmitAttention(const Region& region, const Schedule& schedule,
                                      const PassOptions& options);

inline int64_t PowerOfTwoAtLeast(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

inline constexpr int64_t kWarp = 32;
// Below this, a kernel's time is its launch, and there is nothing to tune.
inline constexpr int64_t kMinTunedBytes = int64_t{1} << 22;
// For one thread. Longer programs compile slowly and overflow the instruction cache.
inline constexpr int kMaxUnrolledInstructions = 4096;

}  // namespace opf
