#include "frontend/model/normalize.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "onnx/defs/schema.h"
#include "support/error.h"

namespace opf {
namespace {

void Embed(pb::TensorProto& proto, ExternalData& external) {
  if (proto.data_location() == pb::TensorProto::EXTERNAL) {
    StoreTensor(TakeTensor(proto, external), proto);
  }
}

void Embed(pb::SparseTensorProto& sparse, ExternalData& external) {
  Embed(*sparse.mutable_values(), external);
  if (sparse.has_indices()) Embed(*sparse.mutable_indices(), external);
}

std::string SignatureOf(const pb::NodeProto& node) {
  pb::NodeProto bare;
  bare.set_op_type(node.op_type());
  bare.set_domain(node.domain());
  for (const pb::AttributeProto& attribute : node.attribute()) {
    const bool has_weights = attribute.has_t() && node.op_type() != "ConstantOfShape";
    if (has_weights || attribute.has_g() || attribute.has_sparse_tensor()) return {};
    *bare.add_attribute() = attribute;
  }
  for (const std::string& name : node.input()) bare.add_input(name.empty() ? "" : "x");
  for (const std::string& name : node.output()) bare.add_output(name.empty() ? "" : "x");
  return bare.SerializeAsString();
}

const pb::OpSchema* FindSchema(const pb::NodeProto& node, int opset) {
  if (IsStandardDomain(node.domain())) {
    const int newest = pb::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
    return opset > newest ? nullptr : pb::OpSchemaRegistry::Schema(node.op_type(), opset);
  }
  // `opset` is not this domain's, so only an operator that has never changed can be checked.
  if (node.domain() != "ai.onnx.ml") return nullptr;
  const pb::OpSchema* latest = pb::OpSchemaRegistry::Schema(node.op_type(), node.domain());
  return latest != nullptr && latest->SinceVersion() == 1 ? latest : nullptr;
}

constexpr int kNoNode = -1;

absl::flat_hash_map<std::string_view, int> FindProducers(const pb::GraphProto& graph) {
  absl::flat_hash_map<std::string_view, int> producers;
  const auto define = [&](const std::string& name, int producer) {
    if (!name.empty() && !producers.emplace(name, producer).second) {
      throw InvalidInput("the value ", Quoted(name), " is defined more than once");
    }
  };
  for (const auto& tensor : graph.initializer()) define(tensor.name(), kNoNode);
  for (const auto& tensor : graph.sparse_initializer()) define(tensor.values().name(), kNoNode);
  auto initializers = std::exchange(producers, {});
  for (const auto& input : graph.input()) define(input.name(), kNoNode);
  producers.merge(initializers);
  for (int i = 0; i < graph.node_size(); ++i) {
    for (const std::string& name : graph.node(i).output()) define(name, i);
  }
  for (const auto& output : graph.output()) {
    if (!producers.contains(output.name())) {
      throw InvalidInput("nothing defines the output ", Quoted(output.name()));
    }
  }
  return producers;
}

// For each node, the nodes that it reads.
std::vector<std::vector<int>> FindDependencies(const pb::GraphProto& graph) {
  const auto producers = FindProducers(graph);
  std::vector<std::vector<int>> dependencies;
  for (const pb::NodeProto& node : graph.node()) {
    std::vector<int>& read = dependencies.emplace_back();
    const auto add = [&](const std::string& name) {
      if (name.empty()) return;
      const auto producer = producers.find(name);
      if (producer == producers.end()) {
        throw InvalidInput("node ", Quoted(DisplayName(node)), " reads the value ", Quoted(name),
                           ", which nothing defines");
      }
      if (producer->second != kNoNode) read.push_back(producer->second);
    };
    std::ranges::for_each(node.input(), add);
    std::ranges::for_each(CapturedNames(node), add);
  }
  return dependencies;
}

}  // namespace

std::string DisplayName(const pb::NodeProto& node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

std::shared_ptr<const Origin> MakeOrigin(const std::shared_ptr<const pb::NodeProto>& node,
                                         int position) {
  return std::make_shared<Origin>(Origin{.position = position,
                                         .name = DisplayName(*node),
                                         .op_type = node->op_type(),
                                         .signature = SignatureOf(*node),
                                         .proto = node});
}

void EmbedNestedTensors(pb::GraphProto& graph, ExternalData& external) {
  for (pb::TensorProto& tensor : *graph.mutable_initializer()) Embed(tensor, external);
  for (auto& sparse : *graph.mutable_sparse_initializer()) Embed(sparse, external);
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) Embed(*attribute.mutable_t(), external);
      if (attribute.has_sparse_tensor()) Embed(*attribute.mutable_sparse_tensor(), external);
      if (attribute.has_g()) EmbedNestedTensors(*attribute.mutable_g(), external);
      for (pb::TensorProto& tensor : *attribute.mutable_tensors()) Embed(tensor, external);
      for (pb::GraphProto& inner : *attribute.mutable_graphs()) EmbedNestedTensors(inner, external);
    }
  }
}

void SortNodes(pb::GraphProto& graph) {
  enum class State { kNew, kOpen, kPlaced };
  std::vector<std::vector<int>> waiting = FindDependencies(graph);
  std::vector<State> states(waiting.size(), State::kNew);
  NodeList sorted;
  std::vector<int> path;
  for (int root = 0; root < graph.node_size(); ++root) {
    if (states[root] == State::kNew) path.push_back(root);
    while (!path.empty()) {
      const int node = path.back();
      states[node] = State::kOpen;
      if (waiting[node].empty()) {
        states[node] = State::kPlaced;
        sorted.Add(std::move(*graph.mutable_node(node)));
        path.pop_back();
        continue;
      }
      const int next = waiting[node].back();
      waiting[node].pop_back();
      if (states[next] == State::kNew) path.push_back(next);
      if (states[next] == State::kOpen) {
        throw InvalidInput("the graph has a cycle through node ",
                           Quoted(DisplayName(graph.node(next))));
      }
    }
  }
  graph.mutable_node()->Swap(&sorted);
}

void CheckAgainstSchema(const pb::NodeProto& node, int opset) {
  const pb::OpSchema* schema = FindSchema(node, opset);
  if (schema == nullptr || schema->Deprecated()) return;
  try {
    schema->Verify(node);
  } catch (const std::runtime_error& error) {
    throw InvalidInput("node ", Quoted(DisplayName(node)), ": ", error.what());
  }
}

}  // namespace opf
