#include "frontend/export/exporter.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "frontend/export/model_files.h"
#include "frontend/export/node_writer.h"
#include "frontend/export/written_model.h"
#include "frontend/model/inference.h"
#include "frontend/model/value_types.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int kFirstIrVersionWithFunctions = 8;
constexpr int kMaxFunctions = 10000;  // ONNX's checker refuses more.

std::string FunctionName(const NodeList& nodes, int number) {
  constexpr size_t kMaxParts = 4;
  std::vector<std::string> parts;
  for (const pb::NodeProto& node : nodes) {
    if (parts.size() < kMaxParts) parts.push_back(node.op_type());
  }
  return absl::StrCat(absl::StrJoin(parts, "_"), "_", number);
}

void WriteFusion(const Node& fusion, NodeWriter& writer, pb::ModelProto& model) {
  NodeList nodes;
  writer.WriteBody(fusion, nodes);
  const auto is_standard = [](const pb::NodeProto& node) { return node.domain().empty(); };
  if (model.ir_version() < kFirstIrVersionWithFunctions ||
      model.functions_size() >= kMaxFunctions || !std::ranges::all_of(nodes, is_standard)) {
    model.mutable_graph()->mutable_node()->MergeFrom(nodes);
    return;
  }
  pb::FunctionProto& function = *model.add_functions();
  function.set_name(FunctionName(nodes, model.functions_size()));
  function.set_domain(kFusedDomain);
  for (const auto& import : model.opset_import()) {
    if (IsStandardDomain(import.domain())) *function.add_opset_import() = import;
  }
  absl::flat_hash_set<std::string> known = {""};
  for (const pb::NodeProto& node : nodes) {
    for (const std::string& name : node.input()) {
      if (known.insert(name).second) function.add_input(name);
    }
    known.insert(node.output().begin(), node.output().end());
  }
  for (const Value* result : fusion.result_values()) function.add_output(writer.NameOf(result));
  function.mutable_node()->Swap(&nodes);

  pb::NodeProto& call = *model.mutable_graph()->add_node();
  call.set_name(function.name());
  call.set_op_type(function.name());
  call.set_domain(kFusedDomain);
  *call.mutable_input() = function.input();
  *call.mutable_output() = function.output();
}

// Writes the sizes that were pinned, and those that follow from them.
void StateKnownSizes(const Type& type, pb::ValueInfoProto& info) {
  if (!type.has_shape || !info.type().has_tensor_type()) return;
  auto& dims = *info.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim();
  if (dims.empty()) {
    for (int axis = 0; axis < type.rank(); ++axis) dims.Add();
  }
  for (int axis = 0; axis < type.rank() && dims.size() == type.rank(); ++axis) {
    if (type.shape[axis].is_constant()) dims[axis].set_dim_value(type.shape[axis].constant());
  }
}

void WriteInterface(const Graph& graph, const SourceModel& source, pb::GraphProto& proto) {
  bool pinned = false;
  proto.clear_input();
  for (const pb::ValueInfoProto& info : source.proto().graph().input()) {
    const size_t next = proto.input_size();
    if (next == graph.inputs().size() || graph.inputs()[next]->name != info.name()) continue;
    pb::ValueInfoProto& input = *proto.add_input() = info;
    if (graph.inputs()[next]->type == source.inputs()[next].type) continue;
    StateKnownSizes(graph.inputs()[next]->type, input);
    pinned = true;
  }
  for (int i = 0; pinned && i < proto.output_size(); ++i) {
    StateKnownSizes(graph.outputs()[i]->type, *proto.mutable_output(i));
  }
  for (int i = 0; i < proto.output_size(); ++i) {
    // The size may be an older opset's count of windows, which ONNX's checker now refuses.
    const Type& type = graph.outputs()[i]->type;
    if (Contradicts(source.outputs()[i].type, type) &&
        source.opset() >= kFirstOpsetWithRightPools) {
      StateKnownSizes(type, *proto.mutable_output(i));
    }
  }
}

// Leaves a size open unless the value is known to have it. A rewrite may have changed it, and the
// file's own may be older than its inputs' shapes.
void WithdrawFalseSizes(const Type& type, pb::ValueInfoProto& info) {
  if (!type.has_shape || !info.type().tensor_type().has_shape()) return;
  auto& tensor = *info.mutable_type()->mutable_tensor_type();
  if (tensor.shape().dim_size() != type.rank()) {
    tensor.clear_shape();
    return;
  }
  for (int axis = 0; axis < type.rank(); ++axis) {
    auto& dim = *tensor.mutable_shape()->mutable_dim(axis);
    if (dim.has_dim_value() && type.shape[axis] != dim.dim_value()) dim.clear_dim_value();
  }
}

void WriteValueInfo(const std::map<std::string, const Value*>& values, const SourceModel& source,
                    pb::GraphProto& proto) {
  absl::flat_hash_set<std::string_view> computed;
  for (const pb::NodeProto& node : proto.node()) {
    computed.insert(node.output().begin(), node.output().end());
  }
  proto.clear_value_info();
  for (const pb::ValueInfoProto& info : source.proto().graph().value_info()) {
    if (!computed.contains(info.name()) || info.name().starts_with(kMadeUpPrefix)) continue;
    pb::ValueInfoProto& kept = *proto.add_value_info() = info;
    if (values.contains(info.name())) WithdrawFalseSizes(values.at(info.name())->type, kept);
  }
}

// Returns the data of the graph's initializers, in order. A string tensor already holds its own.
std::vector<Tensor> DescribeInitializers(std::vector<NamedTensor> constants,
                                         const SourceModel& source, pb::GraphProto& proto) {
  // A second run names made-up constants at other moments, and must write the same file.
  std::ranges::stable_partition(constants, [](const NamedTensor& constant) {
    return !constant.name.starts_with(kMadeUpPrefix);
  });
  for (const Port& input : source.inputs()) {
    if (source.initializers().contains(input.name))
      constants.push_back({input.name, input.default_value});
  }
  absl::flat_hash_map<std::string_view, const pb::TensorProto*> originals;
  std::vector<Tensor> data;
  proto.clear_initializer();
  for (const pb::TensorProto& original : source.proto().graph().initializer()) {
    originals[original.name()] = &original;
    if (source.initializers().contains(original.name())) continue;
    *proto.add_initializer() = original;
    data.emplace_back();
  }
  for (const auto& [name, tensor] : constants) {
    pb::TensorProto& initializer = *proto.add_initializer();
    if (originals.contains(name)) initializer = *originals[name];
    initializer.set_name(name);
    DescribeTensor(tensor, initializer);
    data.push_back(tensor);
    if (source.proto().ir_version() >= 4) continue;
    pb::ValueInfoProto& input = *proto.add_input();
    input.set_name(name);
    input.mutable_type()->mutable_tensor_type()->set_elem_type(initializer.data_type());
    StateKnownSizes(tensor.type(), input);
  }
  return data;
}

// Imports `domain` if a node needs it.
void Require(std::string_view domain, int64_t version, pb::ModelProto& model) {
  bool is_needed = false;
  ForEachNode(model.graph(),
              [&](const pb::NodeProto& node) { is_needed |= node.domain() == domain; });
  if (domain.empty() || !is_needed ||
      std::ranges::count(model.opset_import(), domain, &pb::OperatorSetIdProto::domain) > 0)
    return;
  pb::OperatorSetIdProto& import = *model.add_opset_import();
  import.set_domain(domain);
  import.set_version(version);
}

}  // namespace

WrittenModel WriteGraph(const Imported& imported, const SourceModel& source,
                        const OpsetImports& imports) {
  const Graph& graph = imported.graph;
  pb::ModelProto model = source.proto();
  pb::GraphProto& proto = *model.mutable_graph();
  proto.clear_node();
  NodeWriter writer(graph, source, imported.nonzero_sizes, *proto.mutable_node());
  for (const Node& node : graph.nodes()) {
    if (node.op == Op::kFusion) {
      WriteFusion(node, writer, model);
    } else {
      writer.Write(node);
    }
  }
  WriteInterface(graph, source, proto);
  if (proto.value_info_size() > 0) WriteValueInfo(writer.ValuesByName(), source, proto);
  Require(kFusedDomain, 1, model);
  for (const auto& [domain, version] : imports) Require(domain, version, model);
  std::vector<Tensor> data = DescribeInitializers(writer.constants(), source, proto);
  return {std::move(model), std::move(data)};
}

ExportSummary Export(const Imported& imported, const SourceModel& source, const Path& path,
                     const OpsetImports& imports) {
  auto [model, data] = WriteGraph(imported, source, imports);
  const int kept_functions = source.proto().functions_size();
  ExportSummary summary{.functions = model.functions_size() - kept_functions};
  ForEachNode(model.graph(), [&](const pb::NodeProto& node) {
    if (node.domain() != kFusedDomain) ++summary.operators[node.op_type()];
  });
  for (int i = kept_functions; i < model.functions_size(); ++i) {
    for (const pb::NodeProto& node : model.functions(i).node()) ++summary.operators[node.op_type()];
  }
  const WrittenFiles written = WriteModelFiles(std::move(model), data, source, path);
  summary.bytes = written.bytes;
  summary.data_file = written.data_file;
  return summary;
}

std::shared_ptr<const SourceModel> ExportToMemory(const Imported& imported,
                                                  const SourceModel& source,
                                                  const OpsetImports& imports) {
  auto [model, data] = WriteGraph(imported, source, imports);
  std::map<std::string, Tensor> weights;
  for (int i = 0; i < std::ssize(data); ++i) {
    if (data[i].has_value()) weights.emplace(model.graph().initializer(i).name(), data[i]);
  }
  return source.Derived(std::move(model), std::move(weights));
}

}  // namespace opf
