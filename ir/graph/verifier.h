#pragma once

#include "ir/graph/graph.h"

namespace opf {

// Checks order, use lists and types, in bodies too. The error names the node and its ONNX origin.
void Verify(const Graph& graph);

}  // namespace opf
