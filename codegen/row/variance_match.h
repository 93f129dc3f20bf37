#pragma once

#include "ir/graph/graph.h"

namespace opf {

// The x of sum((x - sum(x) / n)^2), or null.
Value* DeviationsOperand(const Node& sum);

}  // namespace opf
