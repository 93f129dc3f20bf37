// Weights that the file holds as codes of 4 or 8 bits, with a scale for each block of them, in the
// form that Op::kUnpack reads.
#pragma once

#include <optional>

#include "ir/graph/builder.h"

namespace opf {

struct PackedWeights {
  Expr words, scales, zero_points;  // The last are u8 if each could be a code.
};

// Nothing unless `weights`, [columns, k], only rearrange such codes, with their blocks along k.
std::optional<PackedWeights> PackWeights(Expr weights);

}  // namespace opf
