// Threads share out the elements of the outputs. It takes elementwise work, movement and short
// reductions.
#pragma once

#include <optional>

#include "ir/plan/plan.h"
#include "passes/fusion/refusal.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

struct LoopSchedule {
  // The outputs are a stack of matrices, and a large input is contiguous down their columns.
  struct Transposed {
    int64_t height, width;
  };

  int64_t elements;
  std::optional<Transposed> transposed;
  Cost cost;
  // For each element.
  int instructions = 0;
  int64_t loaded_bytes = 0;  // From inputs that are about as large as the outputs.
  double throughput_us = 0;  // The time if other threads hid the latency of loads.
};

OrRefusal<LoopSchedule> ScheduleLoop(const Region& region, const DeviceDescription& device);

}  // namespace opf
