#pragma once

#include "passes/pass.h"

namespace opf {

// A GroupNorm flattens each group of channels, which ties it to an image with its channels first.
// Between two wide convolutions, this gives it an image with them last, between two Transposes.
void PutChannelGroupsLast(Graph& graph, PassContext& context);

}  // namespace opf
