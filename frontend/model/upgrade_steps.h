// Every change of a standard operator's form or meaning from opset 7 on. ONNX's version converter
// gets several of them wrong, and refuses a graph with a node that it does not know.
#pragma once

#include <map>
#include <string>

#include "frontend/model/proto.h"
#include "ir/tensor/tensor.h"

namespace opf {

// The steps cover the opsets up to this one. Before raising it, read ONNX's changelog.
inline constexpr int kNewestUpgrade = 28;

// What is known of a graph's values. A step spends more nodes on what is not.
struct KnownValues {
  std::map<std::string, Type> types;
  std::map<std::string, Tensor> constants;
};

// Rewrites the nodes of `graph` and its subgraphs. Each value keeps its name and its type. Throws
// Unsupported for a node that has no form in the opset `to`.
void UpgradeNodes(pb::GraphProto& graph, int from, int to, const KnownValues& known,
                  NameSource& names);

// Whether `node`, which is written for one version of its domain, holds unchanged in an older one.
// Outside the standard domain, `wanted` may be newer too.
bool MeansTheSame(const pb::NodeProto& node, int written, int wanted);

}  // namespace opf
