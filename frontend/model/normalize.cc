#include "frontend/model/normalize.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "onnx/checker.h"
#include "onnx/defs/schema.h"
#include "onnx/inliner/inliner.h"
#include "support/error.h"

namespace opf {
namespace {

// Our own functions use the caller's names, so their nodes go back unchanged. ONNX's inliner would
// rename them, and optimizing twice would give a different file.
void SpliceFusedFunctions(pb::ModelProto& model) {
  absl::flat_hash_map<std::string, pb::FunctionProto*> functions;
  for (pb::FunctionProto& function : *model.mutable_functions()) {
    if (function.domain() == kFusedDomain) functions[function.name()] = &function;
  }
  if (functions.empty()) return;
  google::protobuf::RepeatedPtrField<pb::NodeProto> nodes;
  for (const pb::NodeProto& node : model.graph().node()) {
    if (node.domain() != kFusedDomain) continue;
    const auto found = functions.find(node.op_type());
    if (found == functions.end() || !std::ranges::equal(node.input(), found->second->input()) ||
        !std::ranges::equal(node.output(), found->second->output())) {
      return;  // Another tool has renamed values.
    }
  }
  for (pb::NodeProto& node : *model.mutable_graph()->mutable_node()) {
    if (node.domain() == kFusedDomain) {
      nodes.MergeFrom(functions.at(node.op_type())->node());
    } else {
      nodes.Add(std::move(node));
    }
  }
  model.mutable_graph()->mutable_node()->Swap(&nodes);
  EraseIf(*model.mutable_functions(), [](const auto& f) { return f.domain() == kFusedDomain; });
}

// A few functions that each call the next one twice would fill any memory. None may be recursive.
void CheckInlinedSize(const pb::ModelProto& model) {
  constexpr int64_t kMaxInlinedNodes = 2'000'000;
  using Nodes = google::protobuf::RepeatedPtrField<pb::NodeProto>;
  absl::flat_hash_map<std::array<std::string_view, 3>, const Nodes*> bodies;
  for (const pb::FunctionProto& function : model.functions()) {
    bodies[{function.domain(), function.name(), function.overload()}] = &function.node();
  }
  int64_t count = -model.graph().node_size();
  const std::function<void(const Nodes&)> visit = [&](const Nodes& nodes) {
    for (const pb::NodeProto& node : nodes) {
      if (++count > kMaxInlinedNodes) {
        throw InvalidInput("they would add more than ", kMaxInlinedNodes, " nodes");
      }
      const auto body = bodies.find({node.domain(), node.op_type(), node.overload()});
      if (body != bodies.end()) visit(*body->second);
      ForEachSubgraph(node, [&](const pb::GraphProto& graph) { visit(graph.node()); });
    }
  };
  visit(model.graph().node());
}

void Embed(pb::TensorProto& proto, ExternalData& external) {
  if (proto.data_location() == pb::TensorProto::EXTERNAL) {
    StoreTensor(TakeTensor(proto, external), proto);
  }
}

std::string SignatureOf(const pb::NodeProto& node) {
  pb::NodeProto bare;
  bare.set_op_type(node.op_type());
  bare.set_domain(node.domain());
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_t() || attribute.has_g() || attribute.has_sparse_tensor()) return {};
    *bare.add_attribute() = attribute;
  }
  for (const std::string& name : node.input()) bare.add_input(name.empty() ? "" : "x");
  for (const std::string& name : node.output()) bare.add_output(name.empty() ? "" : "x");
  return bare.SerializeAsString();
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

void InlineFunctions(pb::ModelProto& model) {
  SpliceFusedFunctions(model);
  try {
    if (model.functions_size() > 0) {
      pb::checker::check_function_call_cycles(model);
      CheckInlinedSize(model);
      pb::inliner::InlineLocalFunctions(model);
    }
  } catch (const std::exception& error) {
    throw InvalidInput("its local functions cannot be inlined: ", error.what());
  }
  if (model.functions_size() == 0) {
    EraseIf(*model.mutable_opset_import(),
            [](const auto& i) { return i.domain() == kFusedDomain; });
  }
}

void EmbedNestedTensors(pb::GraphProto& graph, ExternalData& external) {
  for (pb::TensorProto& tensor : *graph.mutable_initializer()) Embed(tensor, external);
  for (pb::NodeProto& node : *graph.mutable_node()) {
    for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) Embed(*attribute.mutable_t(), external);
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
  google::protobuf::RepeatedPtrField<pb::NodeProto> sorted;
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
  if (!IsStandardDomain(node.domain())) return;
  const pb::OpSchema* schema = pb::OpSchemaRegistry::Schema(node.op_type(), opset);
  const int newest = pb::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
  if (schema == nullptr || schema->Deprecated() || opset > newest) return;
  try {
    schema->Verify(node);
  } catch (const std::runtime_error& error) {
    throw InvalidInput("node ", Quoted(DisplayName(node)), ": ", error.what());
  }
}

}  // namespace opf
