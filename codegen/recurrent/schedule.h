// A loop whose body multiplies one part of its state by weights, and does the rest unit by unit, as
// an LSTM does, is one kernel. See kernels/recurrent.
#pragma once

#include <vector>

#include "codegen/scalar/scalar_program.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"
#include "passes/options.h"

namespace opf {

// kernels/recurrent/recurrence.cuh explains these.
struct RecurrenceTiling {
  int64_t blocks = 1, own_units = 0, rows = 1, parts = 8, chunks = 0, held = 0;
  int64_t shared_bytes = 0;
  double step_us = 0;

  int64_t threads() const { return own_units * parts; }
};

struct RecurrenceSchedule {
  // The body, from the loop's operands to its results.
  Region region;
  Value* sums = nullptr;  // [matrices, rows, columns]
  int64_t matrices = 0, rows = 0, units = 0, columns = 0;
  int64_t steps = 0, states = 0, fed_state = 0;
  // A unit reads the column `unit * unit_stride + gates[i]`.
  int64_t unit_stride = 0;
  Ints gates;
  ScalarProgram first, cell;
  std::vector<RecurrenceTiling> tilings;  // The fastest first.
};

// The body's weights must be among the loop's operands, and transposed.
OrRefusal<RecurrenceSchedule> ScheduleRecurrence(const Node& loop, const DeviceDescription& device);

// With no buffers yet. `is_weight` tells that for each operand.
Launch EmitRecurrence(const Node& loop, const std::vector<bool>& is_weight,
                      const PassOptions& options);

}  // namespace opf
