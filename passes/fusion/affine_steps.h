// A norm shifts and scales each plane several times: by a bias, its statistics and its weights. One
// multiply-add does all of that, with a scale and a shift that are computed once for each plane.
#pragma once

#include <span>

#include "ir/graph/graph.h"

namespace opf {

// `followers` are a convolution and what depends on it, in order. Leaves dead nodes.
void MergeAffineSteps(Graph& graph, std::span<Node* const> followers);

}  // namespace opf
