// What attention costs, as a whole and with each tiling.
#pragma once

#include "codegen/attention/schedule.h"
#include "codegen/attention/tilings.h"

namespace opf {

Cost AttentionCost(const Region& region, const AttentionSchedule& schedule,
                   const PassOptions& options);

struct AttentionSizes {
  int64_t heads, queries, keys, depth, width;
};
// By not reading the tiles that a causal mask hides.
double SavedBySkippingUs(const AttentionSizes& sizes, DType dtype, const PassOptions& options);
// Two matmuls and a softmax may be faster, but they store the scores.
bool PaysToFuseLargeHeads(const AttentionSizes& sizes, DType dtype, bool has_masks,
                          const PassOptions& options);

// Of one SM: in the 16-bit main loop, in the same for large heads, and in that of tf32 and fp32.
double PredictCycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                     const DeviceDescription& device);
double PredictStripCycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                          const DeviceDescription& device);
double PredictTf32Cycles(const AttentionSchedule& attention, const AttentionTiling& tiling,
                         bool is_split, const DeviceDescription& device);

// Behind another kernel, and on tensor cores unless it has `vector_blocks`.
double PredictFewQueriesUs(const AttentionSchedule& attention, const DeviceDescription& device);

}  // namespace opf
