#include "frontend/model/proto.h"

#include "absl/container/flat_hash_set.h"

namespace opf {
namespace {

void ForEachOwnName(const pb::GraphProto& graph,
                    const std::function<void(const std::string&)>& visit) {
  for (const auto& input : graph.input()) visit(input.name());
  for (const auto& tensor : graph.initializer()) visit(tensor.name());
  for (const auto& tensor : graph.sparse_initializer()) visit(tensor.values().name());
  for (const pb::NodeProto& node : graph.node()) {
    for (const std::string& name : node.output()) visit(name);
  }
}

}  // namespace

void ForEachSubgraph(const pb::NodeProto& node,
                     const std::function<void(const pb::GraphProto&)>& visit) {
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_g()) visit(attribute.g());
    for (const pb::GraphProto& graph : attribute.graphs()) visit(graph);
  }
}

std::vector<std::string> CapturedNames(const pb::NodeProto& node) {
  std::vector<std::string> captured;
  absl::flat_hash_set<std::string> seen;
  ForEachSubgraph(node, [&](const pb::GraphProto& graph) {
    absl::flat_hash_set<std::string> own = {""};
    ForEachOwnName(graph, [&](const std::string& name) { own.insert(name); });
    const auto read = [&](const std::string& name) {
      if (!own.contains(name) && seen.insert(name).second) captured.push_back(name);
    };
    for (const pb::NodeProto& inner : graph.node()) {
      for (const std::string& name : inner.input()) read(name);
      for (const std::string& name : CapturedNames(inner)) read(name);
    }
    for (const auto& output : graph.output()) read(output.name());
  });
  return captured;
}

void ForEachDefinedName(const pb::GraphProto& graph,
                        const std::function<void(const std::string&)>& visit) {
  ForEachOwnName(graph, visit);
  for (const pb::NodeProto& node : graph.node()) {
    ForEachSubgraph(node, [&](const pb::GraphProto& inner) { ForEachDefinedName(inner, visit); });
  }
}

}  // namespace opf
