#include "frontend/model/upgrade.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "frontend/export/node_writer.h"
#include "frontend/model/normalize.h"
#include "onnx/shape_inference/implementation.h"
#include "onnx/version_converter/convert.h"
#include "support/error.h"

namespace opf {
namespace {

int64_t LeastIrVersion(int opset) {
  constexpr std::array kFirstOpsets = {9,  10, 11, 12, 15,
                                       19, 21, 23, 24, 25};  // From version 4 on.
  return 3 + std::ranges::count_if(kFirstOpsets, [&](int first) { return first <= opset; });
}

// In opset 10 an axis that shrinks rounds up, and one that grows rounds down.
std::string OldNearestMode(const pb::NodeProto& resize, const pb::GraphProto& graph) {
  const pb::TensorProto* scales = nullptr;
  for (const pb::TensorProto& tensor : graph.initializer()) {
    if (tensor.name() == resize.input(2)) scales = &tensor;
  }
  for (const pb::NodeProto& node : graph.node()) {
    if (node.op_type() == "Constant" && node.output(0) == resize.input(2))
      scales = &node.attribute(0).t();
  }
  if (scales != nullptr) {
    const std::vector<double> numbers = ReadTensor(*scales).ToVector<double>();
    if (std::ranges::all_of(numbers, [](double scale) { return scale >= 1; })) return "floor";
    if (std::ranges::all_of(numbers, [](double scale) { return scale <= 1; })) return "ceil";
  }
  throw Unsupported("node ", Quoted(DisplayName(resize)),
                    " cannot be upgraded: no newer Resize "
                    "rounds as it does, unless constant scales all grow or all shrink");
}

// ONNX's converter leaves an old Resize with the new defaults, which sample elsewhere.
void KeepOldSampling(pb::GraphProto& graph, int from) {
  for (pb::NodeProto& node : *graph.mutable_node()) {
    bool is_nearest = true;
    for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) KeepOldSampling(*attribute.mutable_g(), from);
      if (attribute.name() == "mode") is_nearest = attribute.s() == "nearest";
    }
    if (node.op_type() != "Resize" || !IsStandardDomain(node.domain())) continue;
    SetAttribute(node, "coordinate_transformation_mode", std::string("asymmetric"));
    if (is_nearest)
      SetAttribute(node, "nearest_mode", from == 10 ? OldNearestMode(node, graph) : "floor");
  }
}

pb::GraphProto Converted(pb::ModelProto model, int opset) {
  try {
    pb::shape_inference::InferShapes(model);
    return pb::version_conversion::ConvertVersion(model, opset).graph();
  } catch (const std::exception& error) {
    throw Unsupported("ONNX cannot upgrade this model to opset ", opset, ": ", error.what());
  }
}

}  // namespace

void UpgradeOpset(pb::ModelProto& model, const pb::ModelProto& with_data, int from, int to) {
  const int newest = pb::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
  if (to < from || to > newest) {
    throw InvalidInput("--opset ", to, " is out of range: the model has opset ", from,
                       ", and can be upgraded as far as ", newest);
  }
  if (model.functions_size() > 0) {
    throw Unsupported("the local function ", Quoted(model.functions(0).name()),
                      " has an opset of its own, so the model cannot be upgraded");
  }
  pb::GraphProto converted = Converted(with_data, to);
  if (from < 11 && to >= 11) KeepOldSampling(converted, from);

  // All else stays as it is, because the converter drops metadata.
  pb::GraphProto& graph = *model.mutable_graph();
  absl::flat_hash_map<std::string_view, const pb::NodeProto*> originals;
  for (const pb::NodeProto& node : graph.node()) {
    if (node.output_size() > 0) originals[node.output(0)] = &node;
  }
  for (pb::NodeProto& node : *converted.mutable_node()) {
    const auto original = node.output_size() > 0 ? originals.find(node.output(0)) : originals.end();
    if (original == originals.end()) continue;
    if (!IsStandardDomain(node.domain()) && CapturedNames(node).empty()) node = *original->second;
    *node.mutable_metadata_props() = original->second->metadata_props();
  }
  graph.mutable_node()->Swap(converted.mutable_node());
  std::set<std::string> initializers;
  for (const pb::TensorProto& tensor : graph.initializer()) initializers.insert(tensor.name());
  for (const pb::TensorProto& tensor : converted.initializer()) {
    if (!initializers.contains(tensor.name())) *graph.add_initializer() = tensor;
  }
  // From IR version 4 on, an initializer that is listed as an input is no constant.
  if (model.ir_version() < 4 && LeastIrVersion(to) >= 4) {
    EraseIf(*graph.mutable_input(),
            [&](const auto& input) { return initializers.contains(input.name()); });
  }
  model.set_ir_version(std::max(model.ir_version(), LeastIrVersion(to)));
  for (pb::OperatorSetIdProto& import : *model.mutable_opset_import()) {
    if (IsStandardDomain(import.domain())) import.set_version(to);
  }
}

}  // namespace opf
