#include "frontend/model/proto.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

namespace opf {

int ImportedVersion(const google::protobuf::RepeatedPtrField<pb::OperatorSetIdProto>& imports,
                    const std::string& domain) {
  int version = 0;
  for (const pb::OperatorSetIdProto& import : imports) {
    if (IsStandardDomain(domain) ? IsStandardDomain(import.domain()) : import.domain() == domain)
      version = static_cast<int>(import.version());
  }
  return version;
}

const pb::AttributeProto* FindAttribute(
    const google::protobuf::RepeatedPtrField<pb::AttributeProto>& attributes,
    std::string_view name) {
  const auto found = std::ranges::find(attributes, name, &pb::AttributeProto::name);
  return found == attributes.end() ? nullptr : &*found;
}

pb::NodeProto MakeNode(const std::string& op_type, const std::vector<std::string>& inputs,
                       const std::string& output) {
  pb::NodeProto node;
  node.set_op_type(op_type);
  node.mutable_input()->Assign(inputs.begin(), inputs.end());
  node.add_output(output);
  return node;
}

void ForEachOwnName(const pb::GraphProto& graph,
                    const std::function<void(const std::string&)>& visit) {
  for (const auto& input : graph.input()) visit(input.name());
  for (const auto& tensor : graph.initializer()) visit(tensor.name());
  for (const auto& tensor : graph.sparse_initializer()) visit(tensor.values().name());
  for (const pb::NodeProto& node : graph.node()) {
    for (const std::string& name : node.output()) visit(name);
  }
}

void ForEachSubgraph(const pb::NodeProto& node,
                     const std::function<void(const pb::GraphProto&)>& visit) {
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_g()) visit(attribute.g());
    for (const pb::GraphProto& graph : attribute.graphs()) visit(graph);
  }
}

void ForEachSubgraph(pb::NodeProto* node, const std::function<void(pb::GraphProto&)>& visit) {
  for (pb::AttributeProto& attribute : *node->mutable_attribute()) {
    if (attribute.has_g()) visit(*attribute.mutable_g());
    for (pb::GraphProto& graph : *attribute.mutable_graphs()) visit(graph);
  }
}

void ForEachNode(const pb::GraphProto& graph,
                 const std::function<void(const pb::NodeProto&)>& visit) {
  for (const pb::NodeProto& node : graph.node()) {
    visit(node);
    ForEachSubgraph(node, [&](const pb::GraphProto& inner) { ForEachNode(inner, visit); });
  }
}

std::vector<std::string> CapturedNames(const pb::GraphProto& graph) {
  std::vector<std::string> captured;
  absl::flat_hash_set<std::string> known = {""};
  ForEachOwnName(graph, [&](const std::string& name) { known.insert(name); });
  const auto read = [&](const std::string& name) {
    if (known.insert(name).second) captured.push_back(name);
  };
  for (const pb::NodeProto& node : graph.node()) {
    std::ranges::for_each(node.input(), read);
    std::ranges::for_each(CapturedNames(node), read);
  }
  for (const auto& output : graph.output()) read(output.name());
  return captured;
}

std::vector<std::string> CapturedNames(const pb::NodeProto& node) {
  std::vector<std::string> captured;
  absl::flat_hash_set<std::string> seen;
  ForEachSubgraph(node, [&](const pb::GraphProto& graph) {
    for (std::string& name : CapturedNames(graph)) {
      if (seen.insert(name).second) captured.push_back(std::move(name));
    }
  });
  return captured;
}

bool IsControlFlow(const pb::NodeProto& node) {
  const std::string& type = node.op_type();
  return IsStandardDomain(node.domain()) && (type == "If" || type == "Loop" || type == "Scan");
}

void RenameValues(pb::GraphProto& graph, const Renamer& captured, const Renamer& defined) {
  absl::flat_hash_map<std::string, std::string> own = {{"", ""}};
  ForEachOwnName(graph, [&](const std::string& name) {
    if (!own.contains(name)) own.emplace(name, defined(name));
  });
  const Renamer renamed = [&](const std::string& name) {
    const auto found = own.find(name);
    return found == own.end() ? captured(name) : found->second;
  };
  const auto rename = [&](auto& message) { message.set_name(renamed(message.name())); };
  for (auto* infos : {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()})
    std::ranges::for_each(*infos, rename);
  std::ranges::for_each(*graph.mutable_initializer(), rename);
  for (auto& sparse : *graph.mutable_sparse_initializer()) rename(*sparse.mutable_values());
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (std::string& name : *node.mutable_input()) name = renamed(name);
    for (std::string& name : *node.mutable_output()) name = renamed(name);
    ForEachSubgraph(&node, [&](pb::GraphProto& inner) { RenameValues(inner, renamed, defined); });
  }
}

void ForEachDefinedName(const pb::GraphProto& graph,
                        const std::function<void(const std::string&)>& visit) {
  ForEachOwnName(graph, visit);
  for (const pb::NodeProto& node : graph.node()) {
    ForEachSubgraph(node, [&](const pb::GraphProto& inner) { ForEachDefinedName(inner, visit); });
  }
}

NameSource::NameSource(const pb::GraphProto& graph) {
  ForEachDefinedName(graph, [&](const std::string& name) { taken_.insert(name); });
  ForEachNode(graph, [&](const pb::NodeProto& node) { taken_.insert(node.name()); });
}

std::string NameSource::Fresh(const std::string& wanted) {
  std::string name = wanted;
  while (!taken_.insert(name).second) name = absl::StrCat(wanted, "_", next_number_++);
  return name;
}

}  // namespace opf
