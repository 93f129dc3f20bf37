// The primitives with indexing kernels, on padded operands. `shape` is the result's, simplified.
#pragma once

#include "passes/padding/padded_value.h"

namespace opf {

Padded PadIndexing(PaddingBuilder& builder, const Node& node, std::vector<Padded> operands,
                   const Shape& shape);

}  // namespace opf
