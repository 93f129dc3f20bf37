#pragma once

#include "ir/graph/graph.h"

namespace opf {

// Seeded random values that are valid for how a graph of primitives uses `input`: indices are in
// range, and what goes under a root or a logarithm is positive. Floats are normal, with another
// scale for each sample, so that a mean over a sample cannot hide a fault.
Tensor RandomValueFor(const Value* input, uint64_t seed);

// Multiplies each float by 1 + amount * u, with u uniform in [-1, 1] and fixed by the seed.
Tensor Perturbed(const Tensor& tensor, double amount, uint64_t seed);

}  // namespace opf
