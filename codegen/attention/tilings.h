// The ways to cut attention into tasks that are worth trying. Choosing them needs no GPU.
#pragma once

#include <vector>

#include "codegen/attention/schedule.h"

namespace opf {

// The headers of the main loops in kernels/ say what these mean.
struct AttentionTiling {
  enum class Loop { kPortable, kHopper, kTf32, kVectors };

  Loop loop;
  int rows, keys;
  int query_stages = 1, stages = 1, boxes = 0;
  int biases = 0;
  int64_t parts = 1;
  int cluster = 1;
  int shares = 1;
  int strips = 1;
  bool splits_depth = false;
  bool takes_turns = false, awaits_sum = false;

  bool wgmma() const { return loop == Loop::kHopper || loop == Loop::kTf32; }
  bool uses_tma() const { return loop == Loop::kHopper; }
  bool is_light() const { return uses_tma() && rows * shares == 64; }
  bool uses_vectors() const { return loop == Loop::kVectors; }
  int threads() const {
    if (uses_vectors()) return kVectorAttentionThreads;
    return rows * shares * 2 + (!wgmma() ? 0 : is_light() ? 32 : 128);
  }
};

// Of each row that TMA loads at once. It is slow to fill the rest of a box with zeros.
inline int PanelBytes(const AttentionSchedule& attention) {
  return std::max(attention.keys.columns, attention.values.columns) <= 32 ? 64 : 128;
}

// What one block has of a head.
inline int OwnDepth(const AttentionSchedule& attention, const AttentionTiling& tiling) {
  const int64_t depth = attention.keys.columns;
  return static_cast<int>(tiling.splits_depth ? RoundUp(CeilDiv(depth, 2), 16) : depth);
}
inline int OwnWidth(const AttentionSchedule& attention, const AttentionTiling& tiling) {
  const int64_t width = attention.values.columns;
  return static_cast<int>(tiling.strips > 1 ? RoundUp(CeilDiv(width, tiling.strips), 64) : width);
}

int SharedBytes(const AttentionSchedule& attention, const AttentionTiling& tiling, bool is_split);
// Not counting parts.
int64_t CountTasks(const AttentionSchedule& attention, const AttentionTiling& tiling);
// In the loops whose blocks stay on their multiprocessors.
int64_t TasksAtOnce(const AttentionTiling& tiling, const DeviceDescription& device);
// Such as those of a cache's newest token. Their kernel serves any number of keys.
inline bool HasFewQueries(const AttentionSchedule& attention) {
  return attention.queries.rows <= 64;
}

// The fastest by a model of one multiprocessor's cycles come first.
std::vector<AttentionTiling> ChooseAttentionTilings(const Region& region,
                                                    const AttentionSchedule& attention,
                                                    const PassOptions& options);
// Those of large heads, for which only the sizes of `attention` need be known.
std::vector<AttentionTiling> StripTilings(const AttentionSchedule& attention,
                                          const PassOptions& options);

}  // namespace opf
