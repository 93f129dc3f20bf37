// Nodes that `optimize` keeps as they are, and that may repeat each other.
#pragma once

#include <string>
#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// Nodes with equal keys give equal results. It is empty if that is not known.
std::string KeyOfKeptNode(const Origin& origin, const std::vector<Value*>& operands);

// Their results have sizes of their own, so only another import can merge them.
bool HasRepeatedKeptNodes(const Graph& graph);

}  // namespace opf
