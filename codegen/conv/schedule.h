// Which convolutions the tile emitter takes, and with which neighbours.
#pragma once

#include <vector>

#include "codegen/conv/tilings.h"
#include "passes/fusion/region.h"

namespace opf {

// The type in which tensor cores would read `conv`, if the compiler should give it to them.
std::optional<DType> TileOperandsOf(const Node& conv, const PassOptions& options);

inline bool IsTileConv(const Node& node) { return IsConv(node.op) && node.operands.size() > 2; }

struct ConvSchedule {
  const Node* conv;
  ConvProblem problem;
  std::vector<ConvTiling> tilings;
};

// Both throw a Refusal if the region cannot be one kernel.
ConvProblem DescribeTileConv(const Region& region, const Node& conv, const PassOptions& options);
ConvSchedule ScheduleTileConv(const Region& region, const Node& conv, const PassOptions& options);

}  // namespace opf
