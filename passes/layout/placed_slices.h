// The steps of an unrolled loop each read their own slice of a sequence. With that slice as a
// buffer, and not an offset in the source, they share one kernel.
#pragma once

#include "passes/pass.h"

namespace opf {

// Takes such Slices out of the fusions that read them.
Pass PlaceSlicesPass();

// In bytes, if `slice` is one aligned run of its operand.
std::optional<int64_t> PlaceOfSlice(const Node& slice);

}  // namespace opf
