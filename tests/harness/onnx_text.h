#pragma once

#include <string>

namespace opf {

// The bytes of an opset 18 model, from a graph in ONNX's own text syntax.
std::string OnnxFromText(const std::string& graph);

}  // namespace opf
