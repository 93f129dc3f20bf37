// A Concat needs no kernel where its parts are stored into their places. Along the outermost axis
// each part is one run of bytes, so a cache that grows along it is not copied if the caller keeps
// it in one buffer. Along another axis, the kernel of each part leaves gaps for the others, and
// any other reader of that part skips them.
#pragma once

#include "passes/fusion/emitter.h"
#include "passes/pass.h"

namespace opf {

// Takes such Concats out of the fusions that would only copy their parts.
Pass PlaceConcatsPass(Emitters emitters);

// How a value is stored, if the pass has made it a part that has gaps.
std::optional<RowSpacing> SpacingOfPart(const Value* value);
// The body of a fusion, with the gaps of its operands and its results.
Region RegionWithGaps(const Node& fusion);

// Whether kernels could store all its parts into their places, as far as their sizes go.
bool HasPlaceableParts(const Node& concat);

// Kernels would share the sectors of shorter rows.
inline constexpr int64_t kLeastPartRowBytes = 64;

}  // namespace opf
