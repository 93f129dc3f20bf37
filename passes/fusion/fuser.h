// The fuser. It merges neighbouring clusters of nodes into launches, in the order of the time that
// each merge saves, for as long as an emitter takes the result.
#pragma once

#include <memory>

#include "passes/fusion/emitter.h"
#include "passes/fusion/fingerprint.h"
#include "passes/pass.h"

namespace opf {

using KnownEstimates = ByRegion<OrRefusal<Estimate>>;

// Makes each launch a fusion node. What stays outside is constants, loops, BitCasts and free
// reshapes.
Pass FusePass(Emitters emitters, std::shared_ptr<KnownEstimates> known);

}  // namespace opf
