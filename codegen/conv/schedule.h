// Which convolutions our kernel takes, and with which neighbours.
#pragma once

#include <vector>

#include "codegen/conv/persistent/tilings.h"
#include "codegen/conv/tilings.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"

namespace opf {

// The type in which tensor cores would read `conv`, if the compiler should give it to them.
std::optional<DType> TileOperandsOf(const Node& conv, const PassOptions& options);

// The time of `conv` alone, without a launch, between images with their channels last.
std::optional<double> ChannelsLastConvUs(const Node& conv, const PassOptions& options);

struct ConvSchedule {
  const Node* conv;
  ConvProblem problem;
  std::vector<ConvTiling> tilings;
  std::vector<PersistentTiling> persistent_tilings;
  Cost cost;
};

OrRefusal<ConvProblem> DescribeConvProblem(const Region& region, const Node& conv,
                                           const PassOptions& options);
OrRefusal<ConvSchedule> ScheduleConv(const Region& region, const Node& conv,
                                     const PassOptions& options);
// Whether a gather can choose an address among the parts of a Concat, and load whole vectors.
bool IsGatheredInParts(const Value* concat);

Refusal NoTileFits();

}  // namespace opf
