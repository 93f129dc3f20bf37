#include "frontend/model/cut.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "frontend/import/importer.h"
#include "frontend/model/proto.h"
#include "frontend/model/value_types.h"
#include "support/error.h"
#include "support/nearest_name.h"

namespace opf {
namespace {

using TensorNames = std::vector<std::string>;
using Declarations = std::map<std::string, pb::ValueInfoProto>;

void CheckTensorNames(const pb::GraphProto& graph, const TensorNames& names) {
  std::set<std::string> own;
  ForEachOwnName(graph, [&](const std::string& name) { own.insert(name); });
  own.erase("");
  for (const std::string& name : names) {
    if (own.contains(name)) continue;
    ForEachDefinedName(graph, [&](const std::string& inner) {
      if (inner != name || name.empty()) return;
      throw InvalidInput("the tensor ", Quoted(name),
                         " exists only inside an If, a Loop or a Scan");
    });
    const auto node = std::ranges::find(graph.node(), name, &pb::NodeProto::name);
    const std::optional<std::string> meant =
        node != graph.node().end() && node->output_size() > 0
            ? node->output(0)
            : spelling::NearestName(name, TensorNames(own.begin(), own.end()));
    throw InvalidInput("the model has no tensor ", Quoted(name),
                       meant ? absl::StrCat("; did you mean ", Quoted(*meant), "?") : "");
  }
}

// Drops what the outputs do not need when `given` come from outside. Returns the names still read.
std::set<std::string> KeepNeeded(pb::GraphProto& graph, const std::set<std::string>& given) {
  std::set<std::string> read;
  for (const pb::ValueInfoProto& output : graph.output()) read.insert(output.name());
  const auto is_needed = [&](const std::string& name) {
    return !name.empty() && read.contains(name) && !given.contains(name);
  };
  NameSource names(graph);
  NodeList kept;
  for (pb::NodeProto& node : *graph.mutable_node() | std::views::reverse) {
    if (std::ranges::none_of(node.output(), is_needed)) continue;
    read.insert(node.input().begin(), node.input().end());
    for (std::string& name : CapturedNames(node)) read.insert(std::move(name));
    // The node stays for another of its outputs.
    for (std::string& name : *node.mutable_output()) {
      if (given.contains(name)) name = names.Fresh(name);
    }
    kept.Add(std::move(node));
  }
  std::reverse(kept.pointer_begin(), kept.pointer_end());
  graph.mutable_node()->Swap(&kept);
  EraseIf(*graph.mutable_value_info(), [&](const auto& info) { return !is_needed(info.name()); });
  return read;
}

// Without the initializers that are neither read nor the default of an input.
std::shared_ptr<const SourceModel> WithWeightsRead(const SourceModel& model, pb::ModelProto edited,
                                                   std::set<std::string> read) {
  pb::GraphProto& graph = *edited.mutable_graph();
  for (const pb::ValueInfoProto& input : graph.input()) read.insert(input.name());
  EraseIf(*graph.mutable_initializer(),
          [&](const auto& tensor) { return !read.contains(tensor.name()); });
  EraseIf(*graph.mutable_sparse_initializer(),
          [&](const auto& sparse) { return !read.contains(sparse.values().name()); });
  std::map<std::string, Tensor> weights;
  for (const pb::TensorProto& tensor : graph.initializer()) {
    const auto found = model.initializers().find(tensor.name());
    if (found != model.initializers().end()) weights.insert(*found);
  }
  return model.Derived(std::move(edited), std::move(weights));
}

std::shared_ptr<const SourceModel> GivingOut(const SourceModel& model, const TensorNames& names,
                                             const Declarations& declared) {
  pb::ModelProto edited = model.proto();
  pb::GraphProto& graph = *edited.mutable_graph();
  graph.clear_output();
  for (const std::string& name : names) *graph.add_output() = declared.at(name);
  std::set<std::string> read = KeepNeeded(graph, {});
  return WithWeightsRead(model, std::move(edited), std::move(read));
}

// A port keeps what the model states. For the rest, an import knows more than ONNX's inference.
Declarations Declare(const SourceModel& model, const TensorNames& names) {
  const pb::GraphProto& graph = model.proto().graph();
  CheckTensorNames(graph, names);
  Declarations declared;
  for (const auto* ports : {&graph.input(), &graph.output()}) {
    for (const pb::ValueInfoProto& port : *ports) declared.emplace(port.name(), port);
  }
  TensorNames inner;
  for (const std::string& name : names) {
    const auto [entry, is_new] = declared.try_emplace(name);
    if (is_new) entry->second.set_name(inner.emplace_back(name));
  }
  if (inner.empty()) return declared;
  const Graph typed = Import(*GivingOut(model, inner, declared)).graph;
  SizeLabels labels;
  for (size_t i = 0; i < inner.size(); ++i) {
    const std::string& name = inner[i];
    if (const Type& type = typed.outputs()[i]->type; type.dtype != DType::kUnknown) {
      declared[name] = labels.Declare(name, type);
      continue;
    }
    const auto stated = std::ranges::find(graph.value_info(), name, &pb::ValueInfoProto::name);
    if (stated == graph.value_info().end())
      throw Unsupported("the type of ", Quoted(name), " is not known, so it cannot be a port");
    declared[name] = *stated;
  }
  return declared;
}

TensorNames WithoutRepeats(const TensorNames& names) {
  std::set<std::string> seen;
  TensorNames distinct;
  for (const std::string& name : names) {
    if (seen.insert(name).second) distinct.push_back(name);
  }
  return distinct;
}

}  // namespace

std::shared_ptr<const SourceModel> Cut(const SourceModel& model, const TensorNames& from,
                                       const TensorNames& to) {
  TensorNames ends = from;
  ends.insert(ends.end(), to.begin(), to.end());
  const Declarations declared = Declare(model, ends);
  const std::set<std::string> given(from.begin(), from.end());
  pb::ModelProto edited = model.proto();
  pb::GraphProto& graph = *edited.mutable_graph();
  if (!to.empty()) graph.clear_output();
  for (const std::string& name : WithoutRepeats(to)) *graph.add_output() = declared.at(name);
  std::set<std::string> read = KeepNeeded(graph, given);

  const auto own_inputs = std::exchange(*graph.mutable_input(), {});
  for (const std::string& name : WithoutRepeats(from)) {
    if (!read.contains(name))
      throw InvalidInput("no output of the part that is kept depends on ", Quoted(name));
    *graph.add_input() = declared.at(name);
  }
  for (const pb::ValueInfoProto& input : own_inputs) {
    if (read.contains(input.name()) && !given.contains(input.name())) *graph.add_input() = input;
  }
  EraseIf(*graph.mutable_initializer(),
          [&](const auto& tensor) { return given.contains(tensor.name()); });
  EraseIf(*graph.mutable_sparse_initializer(),
          [&](const auto& sparse) { return given.contains(sparse.values().name()); });
  return WithWeightsRead(model, std::move(edited), std::move(read));
}

std::shared_ptr<const SourceModel> WithOutputs(const SourceModel& model,
                                               const TensorNames& outputs) {
  return GivingOut(model, outputs, Declare(model, outputs));
}

}  // namespace opf
