#include "harness/onnx_text.h"

#include <stdexcept>

#include "onnx/defs/parser.h"

namespace opf {

std::string OnnxFromText(const std::string& graph) {
  const std::string text = R"(<ir_version: 8, opset_import: ["" : 18]> )" + graph;
  opfuse_onnx::ModelProto model;
  const auto status = opfuse_onnx::OnnxParser::Parse(model, text);
  if (!status.IsOK()) throw std::invalid_argument(status.ErrorMessage());
  return model.SerializeAsString();
}

}  // namespace opf
