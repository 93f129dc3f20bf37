// The text form of a graph, for dumps and tests:
//   graph(%x: f32[batch,3]) {
//     %c = constant() values=[2] : f32[]
//     %t = transpose(%x) order=[1,0]
//     %y = mul(%t, %c)
//     return %y
//   }
// A result type that follows from the operands may be left out. Large constants print without
// their values, and a constant without values parses as seeded random ones.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph/graph.h"

namespace opf {

std::string ToText(const Graph& graph);

// Each parsed node counts as an ONNX node that is named after its first result.
Graph ParseGraph(std::string_view text);

}  // namespace opf
