// Checks a parsed model, and brings it into the one form that the importer reads.
#pragma once

#include "frontend/model/proto.h"
#include "frontend/tensors/tensor_proto.h"
#include "ir/graph/graph.h"

namespace opf {

// Reads the external data of attributes and subgraphs into the message, so that a node can be
// written to another folder as it is.
void EmbedNestedTensors(pb::GraphProto& graph, ExternalData& external);

// Puts producers before their readers, and otherwise keeps the order. A cycle, and a value that is
// defined twice or never, are errors.
void SortNodes(pb::GraphProto& graph);

// Checks the counts of inputs and outputs, and the attributes, of an operator that ONNX defines.
void CheckAgainstSchema(const pb::NodeProto& node, int opset);

// The node's name, or its first output's when it has none.
std::string DisplayName(const pb::NodeProto& node);

std::shared_ptr<const Origin> MakeOrigin(const std::shared_ptr<const pb::NodeProto>& node,
                                         int position);

}  // namespace opf
