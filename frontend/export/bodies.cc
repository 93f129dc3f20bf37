#include "frontend/export/bodies.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "frontend/export/body_model.h"
#include "frontend/export/node_writer.h"
#include "frontend/export/written_model.h"
#include "frontend/model/normalize.h"
#include "ir/graph/builder.h"
#include "support/error.h"

namespace opf {
namespace {

// A smaller constant stays in its body, where shape inference can read it.
constexpr int64_t kMaxOwnConstantBytes = 1024;

bool HoldsBodies(const Node& node) {
  return node.op == Op::kOpaque && node.spelling() != nullptr &&
         IsControlFlow(*node.spelling()->proto);
}

bool IsWeight(const Value* value) {
  return value->constant() != nullptr && value->constant()->bytes() > kMaxOwnConstantBytes;
}

// The weights of a graph, by their contents.
class WeightPool {
 public:
  explicit WeightPool(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      if (node.op == Op::kConstant && IsWeight(node.result())) Add(node.result());
    }
  }

  Value* Intern(const Tensor& tensor, const std::string& name, Builder& builder) {
    const std::string type = tensor.type().ToString();
    if (const auto same = by_address_.find({type, tensor.data()}); same != by_address_.end())
      return same->second;
    // Weights of other types are never read.
    for (Value* value : std::exchange(unread_[type], {}))
      by_content_.try_emplace({type, value->constant()->view()}, value);
    if (const auto equal = by_content_.find({type, tensor.view()}); equal != by_content_.end())
      return equal->second;
    Value* value = builder.Constant(tensor);
    value->name = name;
    Add(value);
    return value;
  }

 private:
  void Add(Value* value) {
    const std::string type = value->type.ToString();
    by_address_.try_emplace({type, value->constant()->data()}, value);
    unread_[type].push_back(value);
  }

  absl::flat_hash_map<std::pair<std::string, const std::byte*>, Value*> by_address_;
  absl::flat_hash_map<std::pair<std::string, std::string_view>, Value*> by_content_;
  absl::flat_hash_map<std::string, std::vector<Value*>> unread_;
};

// Rules leave weights alone that something else reads, so these are outputs while they run.
void RewriteKeeping(const absl::flat_hash_set<const std::byte*>& weights, BodyModel& body,
                    const BodyRewriter& rewrite) {
  Graph& graph = body.imported.graph;
  const size_t outputs = graph.outputs().size();
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kConstant && weights.contains(node.result()->constant()->data()))
      graph.AddOutput(node.result());
  }
  rewrite(*body.model, graph);
  for (Node& end = graph.return_node(); end.operands.size() > outputs; end.operands.pop_back()) {
    std::vector<Node*>& users = end.operands.back()->users;
    users.erase(std::ranges::find(users, &end));
  }
  graph.EraseDeadNodes();
}

// Not every runtime lets a body give out an initializer.
void ComputeConstantOutputs(pb::GraphProto& body) {
  NameSource names(body);
  absl::flat_hash_set<std::string> outputs;
  for (const pb::ValueInfoProto& output : body.output()) outputs.insert(output.name());
  absl::flat_hash_map<std::string, std::string> renamed;
  for (const pb::TensorProto& tensor : body.initializer()) {
    if (!outputs.contains(tensor.name())) continue;
    renamed[tensor.name()] = names.Fresh(std::string(kMadeUpConstantPrefix));
  }
  if (renamed.empty()) return;
  const auto declared = body.output();
  RenameValues(body, std::identity(), [&](const std::string& name) {
    return renamed.contains(name) ? renamed.at(name) : name;
  });
  *body.mutable_output() = declared;
  for (const pb::ValueInfoProto& output : declared) {
    if (const auto constant = renamed.extract(output.name()))
      *body.add_node() = MakeNode("Identity", {constant.mapped()}, output.name());
  }
}

// So that rewriting a body again writes the same.
void SortInitializersByUse(pb::GraphProto& body) {
  absl::flat_hash_map<std::string, size_t> order;
  const auto read = [&](const std::string& name) { order.try_emplace(name, order.size()); };
  for (const pb::NodeProto& node : body.node()) {
    std::ranges::for_each(node.input(), read);
    std::ranges::for_each(CapturedNames(node), read);
  }
  for (const pb::TensorProto& tensor : body.initializer()) read(tensor.name());
  auto& initializers = *body.mutable_initializer();
  std::sort(
      initializers.pointer_begin(), initializers.pointer_end(),
      [&](const auto* a, const auto* b) { return order.at(a->name()) < order.at(b->name()); });
}

class HolderRewriter {
 public:
  HolderRewriter(Graph& graph, Node& node, const SourceModel& model, WeightPool& pool)
      : builder_(graph, node, node.origins),
        node_(node),
        model_(model),
        pool_(pool),
        proto_(std::make_shared<pb::NodeProto>(*node.spelling()->proto)) {
    auto operand = node.operands.begin();
    for (const std::string& name : proto_->input())
      listed_.push_back(name.empty() ? nullptr : *operand++);
    absl::flat_hash_map<std::string, std::string> names;
    for (const std::string& name : CapturedNames(*proto_)) names[name] = Capture(*operand++);
    ForEachSubgraph(proto_.get(), [&](pb::GraphProto& body) { Rename(body, names); });
  }

  void RewriteEach(SharedWeights shared, const BodyRewriter& rewrite,
                   std::vector<SkippedBody>& skipped) {
    const absl::flat_hash_set<const std::byte*> kept = WeightsToKeep(shared);
    ForEachSubgraph(proto_.get(), [&](pb::GraphProto& body) {
      try {
        BodyModel inner = ImportBody(model_, *proto_, body, listed_, captured_);
        RewriteKeeping(kept, inner, rewrite);
        body = AsBody(WriteGraph(inner.imported, *inner.model), body);
      } catch (const Error& error) {
        // A branch need not be valid for the sizes with which it is never taken.
        if (error.code() == ErrorCode::kInternal) throw;
        skipped.push_back({node_.origins, error.what()});
      }
    });
  }

  void ReplaceNode() {
    std::vector<Value*> operands(
        node_.operands.begin(),
        node_.operands.begin() + std::ssize(listed_) - std::ranges::count(listed_, nullptr));
    for (const std::string& name : CapturedNames(*proto_)) operands.push_back(captured_.at(name));
    attr::Opaque attributes{node_.opaque().reason, MakeOrigin(proto_, node_.spelling()->position)};
    const Node& holder = builder_.EmitNode(Op::kOpaque, std::move(operands), std::move(attributes),
                                           node_.result_types());
    for (size_t i = 0; i < holder.results.size(); ++i)
      Graph::ReplaceUses(node_.results[i].get(), holder.results[i].get());
  }

 private:
  static void Rename(pb::GraphProto& body,
                     const absl::flat_hash_map<std::string, std::string>& captured) {
    const auto renamed = [&](const std::string& name) {
      const auto found = captured.find(name);
      return found == captured.end() ? name : found->second;
    };
    RenameValues(body, renamed, std::identity());
  }

  // One name for each value, which holds until the graph is written.
  std::string Capture(Value* value) {
    const auto& results = value->producer->results;
    const auto index =
        std::ranges::find(results, value, &std::unique_ptr<Value>::get) - results.begin();
    std::string name = absl::StrCat(kMadeUpPrefix, "captured_", value->producer->id, "_", index);
    captured_[name] = value;
    return name;
  }

  absl::flat_hash_set<const std::byte*> WeightsToKeep(SharedWeights shared) const {
    absl::flat_hash_set<const std::byte*> kept;
    absl::flat_hash_set<const Value*> seen;
    const auto is_holder = [](const Node* user) { return HoldsBodies(*user); };
    ForEachSubgraph(*proto_, [&](const pb::GraphProto& body) {
      for (const std::string& name : CapturedNames(body)) {
        const Value* value = captured_.at(name);
        const bool is_shared = !seen.insert(value).second || value->users.size() > 1;
        if (IsWeight(value) && is_shared &&
            (shared == SharedWeights::kStay || !std::ranges::all_of(value->users, is_holder)))
          kept.insert(value->constant()->data());
      }
    });
    return kept;
  }

  pb::GraphProto AsBody(WrittenModel written, const pb::GraphProto& original) {
    pb::GraphProto body = std::move(*written.proto.mutable_graph());
    ComputeConstantOutputs(body);
    *body.mutable_input() = original.input();
    // There, an initializer would have to be an input of the body.
    const bool keeps_none = model_.proto().ir_version() < 4;
    absl::flat_hash_map<std::string, std::string> moved;
    auto data = written.data.begin();
    for (pb::TensorProto& initializer : std::exchange(*body.mutable_initializer(), {})) {
      const Tensor& tensor = *data++;
      if (tensor.has_value() && (keeps_none || tensor.bytes() > kMaxOwnConstantBytes)) {
        moved[initializer.name()] = Capture(pool_.Intern(tensor, initializer.name(), builder_));
        continue;
      }
      if (tensor.has_value()) StoreTensor(tensor, initializer);
      *body.add_initializer() = std::move(initializer);
    }
    Rename(body, moved);
    SortInitializersByUse(body);
    return body;
  }

  Builder builder_;
  Node& node_;
  const SourceModel& model_;
  WeightPool& pool_;
  std::shared_ptr<pb::NodeProto> proto_;
  std::vector<const Value*> listed_;
  std::map<std::string, Value*> captured_;
};

}  // namespace

bool HasBodies(const Graph& graph) { return std::ranges::any_of(graph.nodes(), HoldsBodies); }

std::vector<SkippedBody> RewriteBodies(Graph& graph, const SourceModel& model, SharedWeights shared,
                                       const BodyRewriter& rewrite) {
  std::vector<SkippedBody> skipped;
  WeightPool pool(graph);
  for (Node& node : graph.nodes()) {
    if (!HoldsBodies(node)) continue;
    HolderRewriter holder(graph, node, model, pool);
    holder.RewriteEach(shared, rewrite, skipped);
    holder.ReplaceNode();
  }
  graph.Sort();  // An equal weight may have stood further down.
  graph.EraseDeadNodes();
  return skipped;
}

Origins AllNodes(const SourceModel& model) {
  Origins nodes;
  for (const auto& outer : model.nodes()) {
    nodes.push_back(outer);
    ForEachSubgraph(*outer->proto, [&](const pb::GraphProto& graph) {
      ForEachNode(graph, [&](const pb::NodeProto& node) {
        nodes.push_back(MakeOrigin({outer->proto, &node}, outer->position));
      });
    });
  }
  return nodes;
}

int64_t StoredBytes(const SourceModel& model) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : model.initializers()) bytes += tensor.bytes();
  for (const auto& node : model.nodes()) {
    if (node->signature.empty()) bytes += static_cast<int64_t>(node->proto->ByteSizeLong());
  }
  return bytes;
}

int64_t StoredBytes(const Graph& graph) {
  int64_t bytes = 0;
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kConstant) bytes += node.result()->constant()->bytes();
    if (HoldsBodies(node)) bytes += static_cast<int64_t>(node.spelling()->proto->ByteSizeLong());
  }
  return bytes;
}

}  // namespace opf
