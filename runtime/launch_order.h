// Which launches of a segment must wait for which, so that independent ones run side by side.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/target/architecture.h"

namespace opf {

struct MemoryUse {
  struct Range {
    intptr_t begin, end;

    bool Overlaps(Range other) const { return begin < other.end && other.begin < end; }
  };
  std::vector<Range> reads, writes;
  bool runs_alone = false;
  double time_us = 0;
};

// For each launch, the earlier ones that it waits for, and none that those wait for already.
std::vector<std::vector<size_t>> FindWaits(const std::vector<MemoryUse>& launches);
// Those, or each for the one before it, where branches would save less than they cost.
std::vector<std::vector<size_t>> ChooseWaits(const std::vector<MemoryUse>& launches,
                                             const Rates& rates);

}  // namespace opf
