// Functions that users write in ONNX's text format: rules, and the bodies of custom operators.
#pragma once

#include <string_view>
#include <vector>

#include "frontend/model/proto.h"

namespace opf {

// There is at least one. Each reads only what it has defined.
std::vector<pb::FunctionProto> ParseFunctions(std::string_view text);

// The version of the standard operators that `function` is written for, or 0 if it imports none.
int WrittenOpset(const pb::FunctionProto& function);

// Throws unless its standard operators exist in `opset`, and mean there what they say.
void CheckFitsOpset(const pb::FunctionProto& function, int opset);

// Makes the functions of `text` local functions of `model`, whose standard opset is `opset`.
void AddDefinitions(pb::ModelProto& model, int opset, std::string_view text);

}  // namespace opf
