// The forms in which `onnx.save` writes a model: binary, and three kinds of text.
#pragma once

#include <string_view>

#include "frontend/model/proto.h"

namespace opf {

// As in `onnx.load`, the file's extension, such as ".json", says which kind of text it is.
void ParseModel(std::string_view bytes, std::string_view extension, pb::ModelProto& model);

}  // namespace opf
