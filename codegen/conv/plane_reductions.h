// Reductions over whole planes of a convolution, arranged so that its epilogue can take them.
#pragma once

#include "passes/pass.h"

namespace opf {

// In front of any reshapes and widenings.
Value* BeforeReinterpreting(Value* value);

// Moves each one directly behind what it reduces. A variance's sum becomes a composite,
// which needs no mean beforehand.
void HoistPlaneReductions(Graph& graph, PassContext& context);

}  // namespace opf
