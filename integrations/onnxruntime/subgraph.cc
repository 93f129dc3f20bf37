#include "subgraph.h"

#include <algorithm>
#include <set>

#include "onnx/onnx_pb.h"

namespace onnx = ONNX_NAMESPACE;

#define ORT_EP_UTILS_ORT_GRAPH_TO_PROTO_IMPL
#include "core/providers/utils/ort_graph_to_proto.h"

namespace opfuse::provider {
namespace {

std::string NameOrEmpty(Ort::ConstValueInfo value) {
  return value == nullptr ? "" : value.GetName();
}

void WriteNode(Ort::ConstNode node, onnx::NodeProto& proto) {
  proto.set_name(node.GetName());
  proto.set_op_type(node.GetOperatorType());
  proto.set_domain(node.GetDomain());
  for (const Ort::ConstValueInfo& input : node.GetInputs()) proto.add_input(NameOrEmpty(input));
  for (const Ort::ConstValueInfo& output : node.GetOutputs()) proto.add_output(NameOrEmpty(output));
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes())
    Ort::ThrowOnError(OrtEpUtils::OrtOpAttrToProto(attribute, *proto.add_attribute()));
}

void WriteConstant(Ort::ConstValueInfo constant, onnx::TensorProto& proto) {
  Ort::ConstValue value{nullptr};
  Ort::ThrowOnError(constant.GetInitializer(value));
  if (value == nullptr) throw Error(OPFUSE_INTERNAL_FAILURE, "nothing gives " + constant.GetName());
  const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
  proto.set_name(constant.GetName());
  proto.set_data_type(type.GetElementType());
  for (const int64_t size : type.GetShape()) proto.add_dims(size);
  proto.set_raw_data(value.GetTensorRawData(), value.GetTensorSizeInBytes());
}

void WritePort(Ort::ConstValueInfo value, const std::set<std::string>& named_dims,
               onnx::ValueInfoProto& proto) {
  if (value.TypeInfo().GetONNXType() != ONNX_TYPE_TENSOR)
    throw Error(OPFUSE_UNSUPPORTED, "'" + value.GetName() + "' is no tensor");
  const Ort::ConstTensorTypeAndShapeInfo type = value.TypeInfo().GetTensorTypeAndShapeInfo();
  proto.set_name(value.GetName());
  onnx::TypeProto::Tensor& tensor = *proto.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(type.GetElementType());
  // Version 1.23 cannot tell a scalar from an unknown rank, so neither gets a shape.
  const std::vector<int64_t> sizes = type.GetShape();
  const std::vector<const char*> names = type.GetSymbolicDimensions();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    auto& dim = *tensor.mutable_shape()->add_dim();
    if (sizes[axis] >= 0) {
      dim.set_dim_value(sizes[axis]);
    } else if (named_dims.contains(names[axis])) {
      dim.set_dim_param(names[axis]);
    }
  }
}

}  // namespace

std::vector<int64_t> SizesOf(Ort::ConstValueInfo value) {
  return value.TypeInfo().GetTensorTypeAndShapeInfo().GetShape();
}

bool IsStatic(Ort::ConstValueInfo value) {
  const std::vector<int64_t> sizes = SizesOf(value);
  return !sizes.empty() && std::ranges::min(sizes) >= 0;
}

std::vector<std::string> NamesOf(const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names(values.size());
  std::ranges::transform(values, names.begin(), NameOrEmpty);
  return names;
}

std::vector<Ort::ConstValueInfo> Present(std::vector<Ort::ConstValueInfo> values) {
  std::erase_if(values, [](const Ort::ConstValueInfo& value) { return value == nullptr; });
  return values;
}

Model ModelOf(const Subgraph& subgraph, Ort::ConstGraph graph) {
  onnx::ModelProto model;
  model.set_ir_version(graph.GetOnnxIRVersion());
  for (const auto& [domain, version] : graph.GetOperatorSets()) {
    onnx::OperatorSetIdProto& opset = *model.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(version);
  }
  onnx::GraphProto& proto = *model.mutable_graph();
  std::set<std::string> defined;
  for (const Ort::ConstValueInfo& input : subgraph.inputs) {
    if (defined.insert(input.GetName()).second)
      WritePort(input, subgraph.named_dims, *proto.add_input());
  }
  for (const Ort::ConstNode& node : subgraph.nodes) {
    for (const Ort::ConstValueInfo& input : Present(node.GetInputs())) {
      if (defined.insert(input.GetName()).second) WriteConstant(input, *proto.add_initializer());
    }
    WriteNode(node, *proto.add_node());
    defined.insert(proto.node().rbegin()->output().begin(), proto.node().rbegin()->output().end());
  }
  for (const Ort::ConstValueInfo& output : subgraph.outputs)
    WritePort(output, {}, *proto.add_output());
  if (model.ByteSizeLong() > INT32_MAX)
    throw Error(OPFUSE_UNSUPPORTED, "the provider takes at most 2 GB of weights in one subgraph");
  const std::string bytes = model.SerializeAsString();
  return Model::FromBytes(bytes.data(), bytes.size()).value();
}

}  // namespace opfuse::provider
