// A Where that replaces one slice of a tensor, as a token does in a cache. The kernel that computes
// the slice can store it there.
#pragma once

#include <optional>

#include "passes/fusion/region.h"

namespace opf {

// Where(Iota == index, part, kept), along one axis.
struct SliceUpdate {
  Value *index, *part, *kept;
  int64_t length;  // Of the axis.
  int64_t inner;   // The elements behind it.
};

// Nothing unless the region compares the positions itself, and reads `kept` from memory.
std::optional<SliceUpdate> AsSliceUpdate(const Region& region, const Value* output);

// Gives each update of one of the graph's inputs a comparison of its own, which can then join it.
void UnshareUpdatedPositions(Graph& graph);

}  // namespace opf
