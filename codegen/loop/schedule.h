// Legality. A region can be one launch exactly when Classify gives it a schedule.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "ir/plan/plan.h"
#include "ir/sizes/index_map.h"
#include "codegen/attention/schedule.h"
#include "passes/pass.h"
#include "passes/fusion/region.h"
#include "codegen/conv/schedule.h"
#include "codegen/matmul/schedule.h"

namespace opf {

// Threads share out the elements of the outputs.
struct LoopSchedule {
  // The outputs are a stack of matrices, and a large input is contiguous down their columns.
  struct Transposed {
    int64_t height, width;
  };
  int64_t elements;
  std::optional<Transposed> transposed;
};

// A group of threads holds each row in its registers.
struct RowSchedule {
  ReduceMaps maps;
  int64_t longest;  // Of the reductions and the outputs' rows.
  bool strided;     // Neighbouring rows, not columns, are neighbours in memory.
};

struct Schedule {
  std::variant<LoopSchedule, RowSchedule, TileSchedule, ConvSchedule, AttentionSchedule,
               ProductCall, ConvCall>
      form;
  Cost cost;
  // For each element of a generated kernel.
  int instructions = 0;
  int64_t loaded_bytes = 0;  // From inputs that are about as large as the kernel's domain.

  std::string emitter() const;
};

struct Decision {
  std::optional<Schedule> schedule;
  std::string reason;  // Why there is none.
};

// Whether cuBLASLt or cuDNN computes `node`.
bool UsesLibrary(const Node& node, const PassOptions& options);

// Whether the region has a product that ignores the options' precision. What follows from such a
// region does not follow from an equal one.
bool IsKeptInFp32(const Region& region, const PassOptions& options);
PassOptions OptionsFor(const Region& region, PassOptions options);

Decision Classify(const Region& region, const PassOptions& options);
Estimate EstimateOf(const Region& region, const PassContext& context);

// The longest row that stays on chip.
int64_t RowCapacity(const DeviceDescription& device);
inline constexpr int64_t kStridedRowCapacity = 1024;
// Shorter runs of neighbouring elements waste most of each memory transaction.
inline constexpr int64_t kMinCoalescedRun = 8;

}  // namespace opf
