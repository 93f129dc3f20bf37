// From ONNX's operators to primitives.
#pragma once

#include "passes/pass.h"

namespace opf {

// Replaces each composite by its body. A node that cannot run is an error.
void OpenComposites(Graph& graph);
Pass LowerPass();

}  // namespace opf
