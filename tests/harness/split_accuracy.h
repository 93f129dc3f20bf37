#pragma once

#include "harness/oracle.h"

namespace opf {

// Checks a split fp32 product of each depth, element by element, on data that is hard for halves.
void CheckSplitAccuracy(Machine& machine, bool mma_sync, Fp32Parts parts, int64_t m, int64_t n,
                        const Ints& depths);

void CheckSplitConvAccuracy(Machine& machine, bool mma_sync, int64_t m, int64_t n,
                            const Ints& channels);
// On real tensor cores: the results are not too small on average, and integers stay exact.
void CheckSplitBias(Machine& machine, Fp32Parts parts, double allowed);

}  // namespace opf
