// Model-local functions. ONNX's own inliner drops their default attributes, and leaves out those
// that are written for another opset.
#pragma once

#include <functional>

#include "frontend/model/proto.h"

namespace opf {

// Replaces each call by its function's body, in the model's opsets, and imports the domains that
// the body needs. A call whose body cannot be written in those opsets stays, with the functions.
void InlineFunctions(pb::ModelProto& model);

// Null if `node` calls none of the model's functions.
const pb::FunctionProto* FindCallee(const pb::ModelProto& model, const pb::NodeProto& node);

// Puts the attributes of `call` where a function's body refers to them. `default_of` gives null for
// an attribute that has no default, and the reference is then dropped.
void BindAttributes(NodeList& body, const pb::NodeProto& call,
                    const std::function<const pb::AttributeProto*(const std::string&)>& default_of);

}  // namespace opf
