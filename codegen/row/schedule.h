// A group of threads holds each row in its registers. It takes any number of reductions whose
// results depend on the row alone, and the work around them.
#pragma once

#include <vector>

#include "ir/plan/plan.h"
#include "ir/sizes/index_map.h"
#include "passes/fusion/refusal.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

// The longest row that runs across memory rather than along it.
inline constexpr int64_t kLongestStridedRow = 1024;

struct RowSchedule {
  ReduceMaps maps;
  int64_t longest;  // Of the reductions and the outputs' rows.
  bool strided;     // Neighbouring rows, not columns, are neighbours in memory.
  bool transposes;  // That holds for only some of its large inputs and outputs.
  Cost cost;
  // For each element.
  int instructions = 0;
  int64_t loaded_bytes = 0;  // From inputs that are about as large as the rows.
};

// It leaves to the loop emitter what that does better.
OrRefusal<RowSchedule> ScheduleRows(const Region& region, const DeviceDescription& device);

std::vector<KernelCall> EmitRows(const Region& region, const RowSchedule& schedule,
                                 const PassOptions& options);

}  // namespace opf
