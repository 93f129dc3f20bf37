#include "frontend/outline/outline.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "frontend/model/functions.h"
#include "frontend/model/model_formats.h"
#include "frontend/model/normalize.h"
#include "frontend/outline/skip_weights.h"
#include "support/error.h"

namespace opf {
namespace {

class Outliner {
 public:
  Outliner(pb::ModelProto model, ExternalData external)
      : model_(std::move(model)), external_(std::move(external)) {}

  ModelOutline Run() && {
    outline_.ir_version = model_.ir_version();
    outline_.producer = absl::StripAsciiWhitespace(
        absl::StrCat(model_.producer_name(), " ", model_.producer_version()));
    for (const auto& imported : model_.opset_import())
      outline_.opsets[imported.domain().empty() ? "ai.onnx" : imported.domain()] =
          imported.version();
    InlineFunctions(model_);
    pb::GraphProto& graph = *model_.mutable_graph();
    names_.emplace(graph);
    for (pb::ValueInfoProto& input : *graph.mutable_input()) own_inputs_[input.name()] = &input;
    Visit(graph);
    EmbedNestedTensors(graph, external_);
    outline_.model = SourceModel::FromBytes(model_.SerializeAsString());
    return std::move(outline_);
  }

 private:
  void Visit(pb::GraphProto& graph) {
    for (pb::NodeProto& node : *graph.mutable_node()) Visit(node);
    const int own_nodes = graph.node_size();
    const bool is_main = &graph == &model_.graph();
    google::protobuf::RepeatedPtrField<pb::TensorProto> small;
    for (pb::TensorProto& tensor : *graph.mutable_initializer()) {
      if (!CountAsWeight(tensor)) {
        *small.Add() = std::move(tensor);
      } else if (is_main) {
        MakeInput(tensor, tensor.name());
      } else {
        *graph.add_node() =
            MakeNode("Identity", {MakeInput(tensor, names_->Fresh("weight"))}, tensor.name());
      }
    }
    graph.mutable_initializer()->Swap(&small);
    NodeList& nodes = *graph.mutable_node();
    std::rotate(nodes.pointer_begin(), nodes.pointer_begin() + own_nodes, nodes.pointer_end());
    for (const auto& sparse : graph.sparse_initializer()) Count(sparse.values());
  }

  void Visit(pb::NodeProto& node) {
    const bool is_standard = IsStandardDomain(node.domain());
    ++outline_.operators[is_standard ? node.op_type() : node.domain() + "." + node.op_type()];
    ForEachSubgraph(&node, [&](pb::GraphProto& inner) { Visit(inner); });
    const auto value =
        std::ranges::find(*node.mutable_attribute(), "value", &pb::AttributeProto::name);
    if (value == node.mutable_attribute()->end() || !value->has_t() || !CountAsWeight(value->t()))
      return;
    if (!is_standard || node.op_type() != "Constant")
      return value->mutable_t()->clear_data_location();
    node.add_input(MakeInput(value->t(), names_->Fresh("weight")));
    node.set_op_type("Identity");
    node.clear_attribute();
  }

  // Returns its bytes.
  int64_t Count(const pb::TensorProto& tensor) {
    const auto dtype = static_cast<DType>(tensor.data_type());
    const Ints sizes(tensor.dims().begin(), tensor.dims().end());
    // Loading says what is wrong with a negative size.
    if (BitWidth(dtype) == 0 || std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }))
      return 0;
    ModelOutline::Stored& stored = outline_.weights[dtype];
    const int64_t bytes = ByteSize(dtype, sizes);
    stored = {stored.tensors + 1, CheckedAdd(stored.elements, Product(sizes)),
              CheckedAdd(stored.bytes, bytes)};
    return bytes;
  }

  // Counts any tensor, and says whether its values are left out.
  bool CountAsWeight(const pb::TensorProto& tensor) {
    const int64_t bytes = Count(tensor);
    const bool is_external = tensor.data_location() == pb::TensorProto::EXTERNAL;
    const bool was_skipped = is_external && tensor.external_data().empty();
    if (!is_external || bytes == 0) return false;
    return was_skipped || !HasLastByte(tensor, bytes) || bytes > kMostKeptBytes;
  }

  bool HasLastByte(const pb::TensorProto& tensor, int64_t bytes) {
    std::string location;
    int64_t offset = 0;
    for (const auto& entry : tensor.external_data()) {
      if (entry.key() == "location") location = entry.value();
      if (entry.key() == "offset" && !absl::SimpleAtoi(entry.value(), &offset)) offset = -bytes;
    }
    try {
      pb::TensorProto last;
      LocateData(location, CheckedAdd(offset, bytes - 1), 1, last);
      external_.Read(last, DType::kU8, {1});
      return true;
    } catch (const Error& error) {
      if (outline_.data_fault.empty())
        outline_.data_fault = error.Within("the end of tensor ", Quoted(tensor.name())).what();
      return false;
    }
  }

  std::string MakeInput(const pb::TensorProto& tensor, const std::string& name) {
    const auto own = own_inputs_.find(name);
    // Before IR version 4 every initializer had to be listed as an input, and was constant.
    outline_.weight_inputs[name] = own != own_inputs_.end() && model_.ir_version() >= 4;
    pb::ValueInfoProto& input =
        own != own_inputs_.end() ? *own->second : *model_.mutable_graph()->add_input();
    input.set_name(name);
    input.clear_type();
    auto& type = *input.mutable_type()->mutable_tensor_type();
    type.set_elem_type(tensor.data_type());
    pb::TensorShapeProto& shape = *type.mutable_shape();
    for (const int64_t size : tensor.dims()) shape.add_dim()->set_dim_value(size);
    return name;
  }

  pb::ModelProto model_;
  ExternalData external_;
  std::optional<NameSource> names_;
  std::map<std::string, pb::ValueInfoProto*> own_inputs_;
  ModelOutline outline_;
};

}  // namespace

ModelOutline OutlineOfFile(const Path& path) {
  const FileReader file(path);
  try {
    const std::optional<std::string> skipped = SkipWeights(file);
    pb::ModelProto model;
    ParseModel(skipped ? *skipped : FileBytes::Read(path).bytes, path.extension().string(), model);
    return Outliner(std::move(model), ExternalData(absolute(path))).Run();
  } catch (const Error& error) {
    throw error.Within(Quoted(path.string()));
  }
}

ModelOutline OutlineOf(const SourceModel& model) {
  pb::ModelProto copy = model.proto();
  for (pb::TensorProto& tensor : *copy.mutable_graph()->mutable_initializer()) {
    const auto data = model.initializers().find(tensor.name());
    if (data == model.initializers().end()) continue;
    if (data->second.bytes() > kMostKeptBytes) {
      tensor.set_data_location(pb::TensorProto::EXTERNAL);
    } else {
      StoreTensor(data->second, tensor);
    }
  }
  return Outliner(std::move(copy), ExternalData()).Run();
}

}  // namespace opf
