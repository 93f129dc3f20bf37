#include "frontend/model/source_model.h"

#include <set>

#include "absl/strings/ascii.h"
#include "frontend/model/functions.h"
#include "frontend/model/model_formats.h"
#include "frontend/model/normalize.h"
#include "frontend/model/proto.h"
#include "frontend/model/sparse.h"
#include "frontend/model/text_functions.h"
#include "frontend/model/upgrade.h"
#include "frontend/model/value_types.h"
#include "frontend/tensors/tensor_proto.h"
#include "support/error.h"

namespace opf {
namespace {

// What converters write for a size that they do not know. Two such sizes need not be equal.
bool IsPlaceholder(const std::string& name) {
  static const std::set<std::string> kWords = {"any",  "dyn", "dynamic",   "nan",    "none",
                                               "null", "unk", "undefined", "unknown"};
  const auto is_sign = [](char letter) {
    return absl::ascii_ispunct(letter) || absl::ascii_isspace(letter);
  };
  return name == "-1" || std::ranges::all_of(name, is_sign) ||
         kWords.contains(absl::AsciiStrToLower(name));
}

std::set<std::string> RepeatedPlaceholders(const pb::GraphProto& graph) {
  std::set<std::string> seen;
  std::set<std::string> repeated;
  for (const pb::ValueInfoProto& input : graph.input()) {
    for (const auto& dim : input.type().tensor_type().shape().dim()) {
      const std::string& name = dim.dim_param();
      if (!name.empty() && IsPlaceholder(name) && !seen.insert(name).second) repeated.insert(name);
    }
  }
  return repeated;
}

// A size with no usable name keeps the one of its own, such as `x[0]`.
Type PortType(const pb::ValueInfoProto& info, const std::set<std::string>& placeholders) {
  Type type = DeclaredType(info);
  if (type.rank() > kMaxRank)
    throw Unsupported(Quoted(info.name()), " has more than ", kMaxRank, " axes");
  for (int axis = 0; axis < type.rank(); ++axis) {
    const std::string& name = info.type().tensor_type().shape().dim(axis).dim_param();
    if (!name.empty() && name != "?" && !placeholders.contains(name))
      type.shape[axis] = Dim::Symbol(name);
  }
  return type;
}

}  // namespace

std::shared_ptr<const SourceModel> SourceModel::Load(const Path& path) {
  const FileBytes file = FileBytes::Read(path);
  try {
    return std::shared_ptr<const SourceModel>(
        new SourceModel(file.bytes, path, ExternalData(std::filesystem::absolute(path))));
  } catch (const Error& error) {
    throw error.Within(Quoted(path.string()));
  }
}

std::shared_ptr<const SourceModel> SourceModel::FromBytes(std::string_view bytes,
                                                          std::optional<FileBytes> data) {
  return std::shared_ptr<const SourceModel>(
      new SourceModel(bytes, std::nullopt, data ? ExternalData(std::move(*data)) : ExternalData()));
}

std::shared_ptr<const SourceModel> SourceModel::WithDefinitions(std::string_view text) const {
  pb::ModelProto edited = *proto_;
  AddDefinitions(edited, opset_, text);
  return Derived(std::move(edited), initializers_);
}

std::shared_ptr<const SourceModel> SourceModel::WithOpset(int opset) const {
  pb::ModelProto edited = *proto_;
  UpgradeOpset(edited, WithShapeOperands(), opset_, opset);
  std::shared_ptr<const SourceModel> upgraded = Derived(std::move(edited), initializers_);
  ForEachNode(upgraded->proto().graph(), [&](const pb::NodeProto& node) {
    if (FindCallee(upgraded->proto(), node) == nullptr) return;
    throw Unsupported("the local function ", Quoted(node.op_type()),
                      " has opsets of its own, so the model cannot be upgraded");
  });
  return upgraded;
}

std::shared_ptr<const SourceModel> SourceModel::Derived(
    pb::ModelProto edited, std::map<std::string, Tensor> weights) const {
  return std::shared_ptr<const SourceModel>(
      new SourceModel(*this, std::move(edited), std::move(weights)));
}

SourceModel::SourceModel(std::string_view bytes, std::optional<Path> path, ExternalData external)
    : proto_(std::make_shared<pb::ModelProto>()), path_(std::move(path)) {
  ParseModel(bytes, path_ ? path_->extension().string() : "", *proto_);
  if (path_) path_ = std::filesystem::absolute(*path_);
  Normalize(external);
  data_files_ = external.files();
}

SourceModel::SourceModel(const SourceModel& source, pb::ModelProto edited,
                         std::map<std::string, Tensor> weights)
    : proto_(std::make_shared<pb::ModelProto>(std::move(edited))),
      initializers_(std::move(weights)),
      path_(source.path_),
      data_files_(source.data_files_) {
  ExternalData none(std::nullopt);
  Normalize(none);
}

void SourceModel::Normalize(ExternalData& external) {
  pb::GraphProto& graph = *proto_->mutable_graph();
  const std::map<std::string, Tensor> shared = initializers_;
  for (pb::TensorProto& tensor : *graph.mutable_initializer()) {
    if (BitWidth(static_cast<DType>(tensor.data_type())) == 0 || shared.contains(tensor.name()))
      continue;
    Tensor data = TakeTensor(tensor, external);
    initializers_[tensor.name()] = std::move(data);
  }
  InlineFunctions(*proto_);
  opset_ = ImportedVersion(proto_->opset_import(), "");
  EmbedNestedTensors(graph, external);
  SortNodes(graph);
  DescribePorts();
  for (const pb::NodeProto& node : graph.node()) {
    nodes_.push_back(MakeOrigin({proto_, &node}, static_cast<int>(nodes_.size())));
    CheckAgainstSchema(node, opset_);
  }
}

void SourceModel::DescribePorts() {
  const pb::GraphProto& graph = proto_->graph();
  const std::set<std::string> placeholders = RepeatedPlaceholders(graph);
  for (const pb::ValueInfoProto& input : graph.input()) {
    Port port{input.name(), PortType(input, placeholders), {}};
    if (const auto initial = initializers_.find(input.name()); initial != initializers_.end()) {
      // Before IR version 4 every initializer had to be listed as an input, and was constant.
      if (proto_->ir_version() < 4) continue;
      port.default_value = initial->second;
    } else if (const auto* sparse = FindSparseInitializer(graph, input.name())) {
      port.default_value = ReadSparseTensor(*sparse);
    }
    for (int axis = 0; axis < port.type.rank(); ++axis) {
      const std::string& name = input.type().tensor_type().shape().dim(axis).dim_param();
      if (placeholders.contains(name))
        placeholders_.emplace(name, port.type.shape[axis].ToString());
    }
    inputs_.push_back(std::move(port));
  }
  for (const pb::ValueInfoProto& output : graph.output()) {
    outputs_.push_back({output.name(), PortType(output, placeholders), {}});
  }
}

pb::ModelProto SourceModel::WithShapeOperands() const {
  constexpr int64_t kMaxShapeOperand = 1024;
  pb::ModelProto copy = *proto_;
  std::set<std::string> overridable;
  for (const Port& input : inputs_) overridable.insert(input.name);
  EraseIf(*copy.mutable_graph()->mutable_initializer(),
          [&](const pb::TensorProto& tensor) { return overridable.contains(tensor.name()); });
  for (pb::TensorProto& tensor : *copy.mutable_graph()->mutable_initializer()) {
    const auto data = initializers_.find(tensor.name());
    if (data != initializers_.end() && data->second.bytes() <= kMaxShapeOperand) {
      StoreTensor(data->second, tensor);
    }
  }
  return copy;
}

Type SourceModel::InferredType(const std::string& name) const {
  // A mutex, because with a static libgcc an exception that leaves pthread_once aborts.
  const std::scoped_lock lock(inference_mutex_);
  if (!inferred_types_) inferred_types_ = InferValueTypes(WithShapeOperands());
  const auto found = inferred_types_->find(name);
  return found == inferred_types_->end() ? Type::Unranked(DType::kUnknown) : found->second;
}

std::vector<std::string> NamesWithSubgraphs(const Origins& nodes) {
  std::vector<std::string> names = Names(nodes);
  for (const auto& node : nodes) {
    ForEachSubgraph(*node->proto, [&](const pb::GraphProto& graph) {
      ForEachNode(graph, [&](const pb::NodeProto& inner) { names.push_back(DisplayName(inner)); });
    });
  }
  return names;
}

}  // namespace opf
