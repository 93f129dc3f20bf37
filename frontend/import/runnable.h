// Whether a model can be compiled. One error names all that is in the way.
#pragma once

#include "frontend/import/importer.h"

namespace opf {

// Throws unless `bindings` give every input a size on each axis, and each is a tensor of numbers.
void ExpectStaticInputs(const SourceModel& model, const Bindings& bindings);

// Throws if `graph`, whose inputs have static shapes, has opaque nodes.
void ExpectSupportedNodes(const Graph& graph);

// Throws if one of `nodes`, or a node of their subgraphs, has an operator that nothing lowers.
void ExpectKnownOperators(const Origins& nodes);

}  // namespace opf
