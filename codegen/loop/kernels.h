// The kinds of loop kernel. Each gives its candidates, the cost model's choice first.
#pragma once

#include <vector>

#include "codegen/loop/schedule.h"

namespace opf {

std::vector<KernelCall> EmitVectors(const Region& region, const LoopSchedule& schedule,
                                    const PassOptions& options);
// Whether it has windows, so that neighbouring rows share much.
bool Slides(const Region& region);
// None if neighbouring rows share no loads.
std::vector<KernelCall> EmitStencils(const Region& region, const LoopSchedule& schedule,
                                     const PassOptions& options);
std::vector<KernelCall> EmitTransposed(const Region& region, const LoopSchedule& schedule,
                                       const PassOptions& options);
// None if the matrices are smaller than a tile.
std::vector<KernelCall> EmitStaged(const Region& region, const LoopSchedule& schedule,
                                   const PassOptions& options);

}  // namespace opf
