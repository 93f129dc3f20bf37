#include "frontend/export/excerpt.h"

#include <algorithm>

#include "frontend/import/importer.h"
#include "frontend/model/proto.h"
#include "frontend/model/sparse.h"
#include "frontend/tensors/tensor_proto.h"
#include "support/error.h"

namespace opf {
namespace {

void DeclareType(const Type& type, pb::ValueInfoProto& info) {
  auto& tensor = *info.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(static_cast<int>(type.dtype));
  pb::TensorShapeProto& shape = *tensor.mutable_shape();
  for (const Dim& dim : type.shape) {
    auto& declared = *shape.add_dim();
    if (dim.is_constant()) declared.set_dim_value(dim.constant());
  }
}

// Returns the nodes that `positions` need, with those themselves.
std::set<int> DeclareOperands(const SourceModel& model, std::set<int> positions,
                              const std::map<std::string, Type>& cuts, pb::GraphProto& graph) {
  const std::map<std::string, int> writers = WritersIn(model);
  std::set<std::string> declared;
  for (std::vector pending(positions.rbegin(), positions.rend()); !pending.empty();) {
    const Origin& node = *model.nodes()[pending.back()];
    pending.pop_back();
    for (const std::string& name : NamesReadBy(node)) {
      const auto writer = writers.find(name);
      if (writer != writers.end() && positions.contains(writer->second)) continue;
      if (!declared.insert(name).second) continue;
      if (cuts.contains(name)) {
        pb::ValueInfoProto& input = *graph.add_input();
        input.set_name(name);
        DeclareType(cuts.at(name), input);
      } else if (writer != writers.end()) {
        positions.insert(pending.emplace_back(writer->second));
      } else if (const auto* sparse = FindSparseInitializer(model.proto().graph(), name)) {
        *graph.add_sparse_initializer() = *sparse;
      } else {
        pb::TensorProto& initializer = *graph.add_initializer();
        initializer.set_name(name);
        StoreTensor(model.initializers().at(name), initializer);
      }
    }
  }
  // A node that came along for one result may give another that was taken as an input.
  const auto is_computed = [&](const pb::ValueInfoProto& input) {
    return writers.contains(input.name()) && positions.contains(writers.at(input.name()));
  };
  EraseIf(*graph.mutable_input(), is_computed);
  return positions;
}

std::set<std::string> NamesReadOutside(const SourceModel& model, const std::set<int>& positions) {
  std::set<std::string> names;
  for (const Port& output : model.outputs()) names.insert(output.name);
  for (const auto& node : model.nodes()) {
    if (!positions.contains(node->position))
      std::ranges::copy(NamesReadBy(*node), std::inserter(names, names.end()));
  }
  return names;
}

}  // namespace

std::vector<std::string> NamesReadBy(const Origin& node) {
  std::vector<std::string> names(node.proto->input().begin(), node.proto->input().end());
  std::erase(names, "");
  std::ranges::move(CapturedNames(*node.proto), std::back_inserter(names));
  return names;
}

std::map<std::string, int> WritersIn(const SourceModel& model) {
  std::map<std::string, int> writers;
  for (const auto& node : model.nodes()) {
    for (const std::string& name : node->proto->output()) writers[name] = node->position;
  }
  writers.erase("");
  return writers;
}

std::string Excerpt(const SourceModel& model, const std::set<int>& positions,
                    const std::map<std::string, Type>& cuts) {
  constexpr int64_t kFirstIrVersionWithPlainInitializers = 4;
  pb::ModelProto excerpt = model.proto();
  excerpt.set_ir_version(std::max(excerpt.ir_version(), kFirstIrVersionWithPlainInitializers));
  excerpt.clear_graph();
  pb::GraphProto& graph = *excerpt.mutable_graph();
  graph.set_name("excerpt");
  for (const int position : DeclareOperands(model, positions, cuts, graph))
    *graph.add_node() = *model.nodes()[position]->proto;
  const std::set<std::string> read_outside = NamesReadOutside(model, positions);
  for (const int position : positions) {
    for (const std::string& name : model.nodes()[position]->proto->output()) {
      if (read_outside.contains(name)) graph.add_output()->set_name(name);
    }
  }
  if (excerpt.ByteSizeLong() > kMaxMessageBytes)
    throw Unsupported("the nodes of an excerpt have more than 2 GB of weights");
  const Graph typed = Import(*SourceModel::FromBytes(excerpt.SerializeAsString())).graph;
  for (int i = 0; i < graph.output_size(); ++i)
    DeclareType(typed.outputs()[i]->type, *graph.mutable_output(i));
  return excerpt.SerializeAsString();
}

}  // namespace opf
