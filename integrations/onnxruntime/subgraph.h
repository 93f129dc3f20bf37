// Some nodes of ONNX Runtime's graph, as a model of their own.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/session/onnxruntime_cxx_api.h"
#include "opfuse/opfuse.hpp"

namespace opfuse::provider {

struct Subgraph {
  std::vector<Ort::ConstNode> nodes;
  // Whatever else the nodes read and do not compute is a constant of the graph.
  std::vector<Ort::ConstValueInfo> inputs, outputs;
  // Other free dimensions lose their names: ONNX Runtime lets those of one name differ, and opfuse
  // does not.
  std::set<std::string> named_dims;
};

// Throws an Error or an Ort::Exception if a value is no tensor, or an attribute cannot be read.
Model ModelOf(const Subgraph& subgraph, Ort::ConstGraph graph);

// A free size is negative. Empty for a scalar, and also if the rank is not known.
std::vector<int64_t> SizesOf(Ort::ConstValueInfo value);
// Whether it has axes, and each has a size.
bool IsStatic(Ort::ConstValueInfo value);

// That of an omitted value is empty.
std::vector<std::string> NamesOf(const std::vector<Ort::ConstValueInfo>& values);

// Without those that are omitted.
std::vector<Ort::ConstValueInfo> Present(std::vector<Ort::ConstValueInfo> values);

}  // namespace opfuse::provider
