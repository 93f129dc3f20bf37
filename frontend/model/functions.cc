#include "frontend/model/functions.h"

#include <array>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "frontend/model/normalize.h"
#include "frontend/model/upgrade_steps.h"
#include "onnx/checker.h"
#include "onnx/defs/schema.h"
#include "support/error.h"

namespace opf {
namespace {

class FunctionIndex {
 public:
  explicit FunctionIndex(const pb::ModelProto& model) {
    for (const pb::FunctionProto& function : model.functions())
      functions_[{function.domain(), function.name(), function.overload()}] = &function;
  }

  const pb::FunctionProto* Find(const pb::NodeProto& call) const {
    const auto found = functions_.find({call.domain(), call.op_type(), call.overload()});
    return found == functions_.end() ? nullptr : found->second;
  }

 private:
  absl::flat_hash_map<std::array<std::string_view, 3>, const pb::FunctionProto*> functions_;
};

// Our own functions use the caller's names, so their nodes go back unchanged. Inlining would
// rename them, and optimizing twice would give a different file.
void SpliceFusedFunctions(pb::ModelProto& model) {
  absl::flat_hash_map<std::string, pb::FunctionProto*> functions;
  for (pb::FunctionProto& function : *model.mutable_functions()) {
    if (function.domain() == kFusedDomain) functions[function.name()] = &function;
  }
  if (functions.empty()) return;
  NodeList nodes;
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
void CheckInlinedSize(const pb::ModelProto& model, const FunctionIndex& functions) {
  constexpr int64_t kMaxInlinedNodes = 2'000'000;
  int64_t count = -model.graph().node_size();
  const std::function<void(const NodeList&)> visit = [&](const NodeList& nodes) {
    for (const pb::NodeProto& node : nodes) {
      if (++count > kMaxInlinedNodes) {
        throw InvalidInput("they would add more than ", kMaxInlinedNodes, " nodes");
      }
      if (const pb::FunctionProto* callee = functions.Find(node)) visit(callee->node());
      ForEachSubgraph(node, [&](const pb::GraphProto& graph) { visit(graph.node()); });
    }
  };
  visit(model.graph().node());
}

// Gives the values and nodes of one copy of a body names that the model does not have yet.
class BodyRenamer {
 public:
  BodyRenamer(NameSource& source, int copy) : source_(source), suffix_(absl::StrCat("__", copy)) {}

  // False if `formal` already stands for another value.
  bool Bind(const std::string& formal, const std::string& actual) {
    return names_.emplace(formal, actual).second;
  }

  const std::string& Renamed(const std::string& name) {
    const auto [entry, is_new] = names_.try_emplace(name);
    if (is_new && !name.empty()) entry->second = source_.Fresh(name + suffix_);
    return entry->second;
  }

  void Rename(NodeList& nodes) {
    for (pb::NodeProto& node : nodes) {
      if (!node.name().empty()) node.set_name(source_.Fresh(node.name() + suffix_));
      for (std::string& name : *node.mutable_input()) name = Renamed(name);
      for (std::string& name : *node.mutable_output()) name = Renamed(name);
      ForEachSubgraph(&node, [&](pb::GraphProto& graph) { BodyRenamer(*this).Rename(graph); });
    }
  }

 private:
  void Rename(pb::GraphProto& graph) {
    // A subgraph's own values hide those outside it.
    ForEachOwnName(graph, [&](const std::string& name) { names_.erase(name); });
    const auto rename = [&](auto& named) { named.set_name(Renamed(named.name())); };
    std::ranges::for_each(*graph.mutable_input(), rename);
    std::ranges::for_each(*graph.mutable_initializer(), rename);
    for (auto& sparse : *graph.mutable_sparse_initializer()) rename(*sparse.mutable_values());
    Rename(*graph.mutable_node());
    std::ranges::for_each(*graph.mutable_output(), rename);
    std::ranges::for_each(*graph.mutable_value_info(), rename);
  }

  NameSource& source_;
  std::string suffix_;
  absl::flat_hash_map<std::string, std::string> names_;
};

class Inliner {
 public:
  Inliner(pb::ModelProto& model, const FunctionIndex& functions)
      : model_(model), functions_(functions), names_(model.graph()) {}

  bool keeps_calls() const { return keeps_calls_; }

  void InlineCalls(pb::GraphProto& graph) {
    for (pb::NodeProto& node : std::exchange(*graph.mutable_node(), {})) Append(node, graph);
  }

 private:
  void Append(pb::NodeProto& node, pb::GraphProto& graph) {
    if (const pb::FunctionProto* callee = functions_.Find(node)) {
      pb::GraphProto body = Instantiate(*callee, node);
      if (FitToModel(body, *callee)) {
        graph.mutable_value_info()->MergeFrom(body.value_info());
        for (pb::NodeProto& inner : *body.mutable_node()) Append(inner, graph);
        return;
      }
      keeps_calls_ = true;
    }
    ForEachSubgraph(&node, [&](pb::GraphProto& inner) { InlineCalls(inner); });
    graph.mutable_node()->Add(std::move(node));
  }

  pb::GraphProto Instantiate(const pb::FunctionProto& function, const pb::NodeProto& call) {
    if (call.input_size() > function.input_size() || call.output_size() > function.output_size()) {
      throw InvalidInput("node ", Quoted(DisplayName(call)), " has more inputs or outputs than ",
                         Quoted(function.name()));
    }
    BodyRenamer renamer(names_, ++copies_);
    for (int i = 0; i < function.input_size(); ++i)
      renamer.Bind(function.input(i), i < call.input_size() ? call.input(i) : "");
    NodeList copies;  // For an output that is an input too, or is given twice.
    for (int i = 0; i < call.output_size(); ++i) {
      if (call.output(i).empty() || renamer.Bind(function.output(i), call.output(i))) continue;
      *copies.Add() = MakeNode("Identity", {renamer.Renamed(function.output(i))}, call.output(i));
    }
    pb::GraphProto body;
    *body.mutable_node() = function.node();
    renamer.Rename(*body.mutable_node());
    body.mutable_node()->MergeFrom(copies);
    BindAttributes(*body.mutable_node(), call, [&](const std::string& name) {
      return FindAttribute(function.attribute_proto(), name);
    });
    for (const pb::ValueInfoProto& info : function.value_info()) {
      if (std::ranges::count(function.input(), info.name()) == 0 &&
          std::ranges::count(function.output(), info.name()) == 0) {
        (*body.add_value_info() = info).set_name(renamer.Renamed(info.name()));
      }
    }
    return body;
  }

  // Writes `body` in the model's opsets, if that can be done.
  bool FitToModel(pb::GraphProto& body, const pb::FunctionProto& function) {
    bool fits = true;
    ForEachNode(body, [&](const pb::NodeProto& node) {
      if (functions_.Find(node) != nullptr) return;
      const int written = ImportedVersion(function.opset_import(), node.domain());
      if (ImportedVersion(model_.opset_import(), node.domain()) == 0) Import(node.domain());
      const int wanted = ImportedVersion(model_.opset_import(), node.domain());
      fits &= written == 0 || written == wanted ||
              (IsStandardDomain(node.domain()) && written >= kOldestOpset && written < wanted) ||
              MeansTheSame(node, written, wanted);
    });
    const int from = ImportedVersion(function.opset_import(), "");
    const int to = ImportedVersion(model_.opset_import(), "");
    try {
      if (fits && from >= kOldestOpset && from < to) UpgradeNodes(body, from, to, {}, names_);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnsupported) throw;
      return false;
    }
    return fits;
  }

  // In the newest version that a function has.
  void Import(const std::string& domain) {
    int version = 0;
    for (const pb::FunctionProto& function : model_.functions())
      version = std::max(version, ImportedVersion(function.opset_import(), domain));
    if (version == 0) return;
    pb::OperatorSetIdProto& import = *model_.add_opset_import();
    import.set_domain(domain);
    import.set_version(version);
  }

  pb::ModelProto& model_;
  const FunctionIndex& functions_;
  NameSource names_;
  int copies_ = 0;
  bool keeps_calls_ = false;
};

}  // namespace

void InlineFunctions(pb::ModelProto& model) {
  SpliceFusedFunctions(model);
  if (model.functions_size() > 0) {
    const FunctionIndex functions(model);
    Inliner inliner(model, functions);
    try {
      pb::checker::check_function_call_cycles(model);
      CheckInlinedSize(model, functions);
      inliner.InlineCalls(*model.mutable_graph());
    } catch (const std::exception& error) {
      throw InvalidInput("its local functions cannot be inlined: ", error.what());
    }
    if (inliner.keeps_calls()) return;
    model.clear_functions();
  }
  EraseIf(*model.mutable_opset_import(), [](const auto& i) { return i.domain() == kFusedDomain; });
}

const pb::FunctionProto* FindCallee(const pb::ModelProto& model, const pb::NodeProto& node) {
  return IsStandardDomain(node.domain()) ? nullptr : FunctionIndex(model).Find(node);
}

void BindAttributes(
    NodeList& body, const pb::NodeProto& call,
    const std::function<const pb::AttributeProto*(const std::string&)>& default_of) {
  for (pb::NodeProto& node : body) {
    ForEachSubgraph(&node, [&](pb::GraphProto& graph) {
      BindAttributes(*graph.mutable_node(), call, default_of);
    });
    for (pb::AttributeProto& attribute : std::exchange(*node.mutable_attribute(), {})) {
      const std::string& reference = attribute.ref_attr_name();
      if (reference.empty()) {
        *node.add_attribute() = std::move(attribute);
        continue;
      }
      const pb::AttributeProto* bound = FindAttribute(call.attribute(), reference);
      if (bound == nullptr) bound = default_of(reference);
      if (bound != nullptr) (*node.add_attribute() = *bound).set_name(attribute.name());
    }
  }
}

}  // namespace opf
