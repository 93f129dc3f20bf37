// The types of a model's values, for the nodes that are not lowered and so cannot tell their own.
#pragma once

#include <map>
#include <string>

#include "frontend/model/proto.h"
#include "ir/tensor/type.h"

namespace opf {

// Whether the two have different numbers on some axis.
bool Contradicts(const Type& stated, const Type& inferred);

// A size that is not a number gets a name of its own, such as `x[0]`.
Type DeclaredType(const pb::ValueInfoProto& info);

// Declares types so that sizes which are equal get one name.
class SizeLabels {
 public:
  pb::ValueInfoProto Declare(const std::string& name, const Type& type);

 private:
  std::vector<std::pair<Dim, std::string>> formulas_;
};

// By ONNX's inference from the inputs, for subgraphs too. `model` holds the data of its small
// constants. A file's `value_info` is often older than its inputs' shapes, so the sizes there count
// only where nothing else tells them and nothing speaks against them.
std::map<std::string, Type> InferValueTypes(const pb::ModelProto& model);

}  // namespace opf
