#include "frontend/model/source_model.h"

#include "frontend/model/normalize.h"
#include "frontend/model/proto.h"
#include "frontend/model/text_functions.h"
#include "frontend/model/upgrade.h"
#include "frontend/tensors/tensor_proto.h"
#include "onnx/shape_inference/implementation.h"
#include "support/error.h"

namespace opf {
namespace {

void Parse(std::string_view bytes, pb::ModelProto& model) {
  if (bytes.empty()) throw InvalidInput("the file is empty");
  if (bytes.starts_with("version https://git-lfs")) {
    throw InvalidInput("this is a Git LFS pointer, not the model; fetch that with `git lfs pull`");
  }
  if (std::ssize(bytes) > kMaxMessageBytes || !model.ParseFromString(bytes) || !model.has_graph() ||
      !model.has_ir_version() || (model.opset_import().empty() && model.ir_version() >= 3)) {
    // Protobuf parses 100 levels of messages, and a subgraph takes three.
    throw InvalidInput(
        "the file is truncated or not an ONNX model, or its subgraphs are nested over 30 deep");
  }
}

// A dimension with no usable name gets one of its own, such as `x[0]`.
Type TypeOf(const pb::ValueInfoProto& info) {
  const auto& tensor = info.type().tensor_type();
  Type type{static_cast<DType>(tensor.elem_type()), {}, tensor.has_shape()};
  if (tensor.shape().dim_size() > kMaxRank) {
    throw Unsupported(Quoted(info.name()), " has more than ", kMaxRank, " axes");
  }
  for (const auto& dim : tensor.shape().dim()) {
    if (dim.has_dim_value() && dim.dim_value() >= 0) {
      type.shape.emplace_back(dim.dim_value());
    } else if (!dim.dim_param().empty() && dim.dim_param() != "?") {
      type.shape.push_back(Dim::Symbol(dim.dim_param()));
    } else {
      type.shape.push_back(Dim::Symbol(absl::StrCat(info.name(), "[", type.rank(), "]")));
    }
  }
  return type;
}

}  // namespace

std::shared_ptr<const SourceModel> SourceModel::Load(const Path& path) {
  const MappedFile file = MappedFile::Open(path);
  try {
    return std::shared_ptr<const SourceModel>(
        new SourceModel(file.bytes, path, ExternalData(std::filesystem::absolute(path))));
  } catch (const Error& error) {
    throw error.Within(Quoted(path.string()));
  }
}

std::shared_ptr<const SourceModel> SourceModel::FromBytes(std::string_view bytes,
                                                          std::optional<MappedFile> data) {
  return std::shared_ptr<const SourceModel>(
      new SourceModel(bytes, std::nullopt, data ? ExternalData(std::move(*data)) : ExternalData()));
}

std::shared_ptr<const SourceModel> SourceModel::WithDefinitions(std::string_view text) const {
  pb::ModelProto edited = *proto_;
  AddDefinitions(edited, opset_, text);
  return std::shared_ptr<const SourceModel>(new SourceModel(*this, std::move(edited)));
}

std::shared_ptr<const SourceModel> SourceModel::WithOpset(int opset) const {
  pb::ModelProto edited = *proto_;
  UpgradeOpset(edited, WithShapeOperands(), opset_, opset);
  return std::shared_ptr<const SourceModel>(new SourceModel(*this, std::move(edited)));
}

SourceModel::SourceModel(std::string_view bytes, std::optional<Path> path, ExternalData external)
    : proto_(std::make_shared<pb::ModelProto>()), path_(std::move(path)) {
  Parse(bytes, *proto_);
  if (path_) path_ = std::filesystem::absolute(*path_);
  Normalize(external);
  data_files_ = external.files();
}

SourceModel::SourceModel(const SourceModel& source, pb::ModelProto edited)
    : proto_(std::make_shared<pb::ModelProto>(std::move(edited))),
      initializers_(source.initializers_),
      path_(source.path_),
      data_files_(source.data_files_) {
  ExternalData none(std::nullopt);
  Normalize(none);
}

void SourceModel::Normalize(ExternalData& external) {
  for (const auto& import : proto_->opset_import()) {
    if (IsStandardDomain(import.domain())) opset_ = static_cast<int>(import.version());
  }
  pb::GraphProto& graph = *proto_->mutable_graph();
  const std::map<std::string, Tensor> shared = initializers_;
  for (pb::TensorProto& tensor : *graph.mutable_initializer()) {
    if (BitWidth(static_cast<DType>(tensor.data_type())) == 0 || shared.contains(tensor.name()))
      continue;
    Tensor data = TakeTensor(tensor, external);
    initializers_[tensor.name()] = std::move(data);
  }
  InlineFunctions(*proto_);
  EmbedNestedTensors(graph, external);
  SortNodes(graph);
  DescribePorts();
  for (const pb::NodeProto& node : graph.node()) {
    nodes_.push_back(MakeOrigin({proto_, &node}, static_cast<int>(nodes_.size())));
    CheckAgainstSchema(node, opset_);
  }
}

void SourceModel::DescribePorts() {
  for (const pb::ValueInfoProto& input : proto_->graph().input()) {
    Port port{input.name(), TypeOf(input), {}};
    if (const auto initial = initializers_.find(input.name()); initial != initializers_.end()) {
      // Before IR version 4 every initializer had to be listed as an input, and was constant.
      if (proto_->ir_version() < 4) continue;
      port.default_value = initial->second;
    }
    inputs_.push_back(std::move(port));
  }
  for (const pb::ValueInfoProto& output : proto_->graph().output()) {
    outputs_.push_back({output.name(), TypeOf(output), {}});
  }
}

pb::ModelProto SourceModel::WithShapeOperands() const {
  constexpr int64_t kMaxShapeOperand = 1024;
  pb::ModelProto copy = *proto_;
  for (pb::TensorProto& tensor : *copy.mutable_graph()->mutable_initializer()) {
    const auto data = initializers_.find(tensor.name());
    if (data != initializers_.end() && data->second.bytes() <= kMaxShapeOperand) {
      StoreTensor(data->second, tensor);
    }
  }
  return copy;
}

Type SourceModel::StatedType(const std::string& name) const {
  std::call_once(inferred_, [&] {
    pb::ModelProto copy = WithShapeOperands();
    try {
      pb::shape_inference::InferShapes(copy);
    } catch (const std::runtime_error&) {
      copy = *proto_;  // Inference is only an aid: what the file itself states still holds.
    }
    for (const auto& info : copy.graph().value_info()) stated_types_[info.name()] = TypeOf(info);
    for (const auto& info : copy.graph().output()) stated_types_[info.name()] = TypeOf(info);
  });
  const auto found = stated_types_.find(name);
  return found == stated_types_.end() ? Type::Unranked(DType::kUnknown) : found->second;
}

}  // namespace opf
