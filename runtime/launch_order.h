// Which launches of a segment must wait for which, so that independent ones run side by side.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/plan/plan.h"
#include "ir/target/architecture.h"

namespace opf {

struct MemoryUse {
  struct Range {
    intptr_t begin, end;
    int64_t width = 0, pitch = 0;  // Of its rows, if they have gaps between them.

    static Range Of(const Buffer& buffer, intptr_t begin);
    bool Overlaps(Range other) const;
  };
  std::vector<Range> reads, writes;
  bool runs_alone = false;
  double time_us = 0;
};

// The libraries share one workspace, and a long launch fills the GPU by itself.
bool RunsAlone(const Launch& launch, const Rates& rates);

// For each launch, the last one that could run beside it, or itself.
std::vector<size_t> FindLastParallel(const std::vector<MemoryUse>& launches);
// For each launch, the earlier ones that it waits for, and none that those wait for already.
std::vector<std::vector<size_t>> FindWaits(const std::vector<MemoryUse>& launches);
// Those, or each for the one before it, where branches would save less than they cost.
std::vector<std::vector<size_t>> ChooseWaits(const std::vector<MemoryUse>& launches,
                                             const Rates& rates);

}  // namespace opf
