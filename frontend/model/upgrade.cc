#include "frontend/model/upgrade.h"

#include <algorithm>
#include <array>
#include <set>

#include "frontend/model/inference.h"
#include "frontend/model/upgrade_steps.h"
#include "frontend/model/value_types.h"
#include "frontend/tensors/tensor_proto.h"
#include "onnx/version_converter/convert.h"
#include "support/error.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

int64_t LeastIrVersion(int opset) {
  constexpr std::array kFirstOpsets = {9,  10, 11, 12, 15,
                                       19, 21, 23, 24, 25};  // From version 4 on.
  return 3 + std::ranges::count_if(kFirstOpsets, [&](int first) { return first <= opset; });
}

std::set<std::string> InitializerNames(const pb::GraphProto& graph) {
  std::set<std::string> names;
  for (const pb::TensorProto& tensor : graph.initializer()) names.insert(tensor.name());
  return names;
}

// The steps begin at the oldest opset that runs. ONNX's converter takes a model that far.
void ConvertOldNodes(pb::GraphProto& graph, pb::ModelProto with_data, int to) {
  pb::GraphProto converted;
  try {
    InferValueInfo(with_data);
    converted = pb::version_conversion::ConvertVersion(with_data, to).graph();
  } catch (const std::exception& error) {
    // An assertion begins with a path on the machine that built ONNX.
    const std::string_view why = error.what();
    const size_t assertion = why.find("failed: ");
    throw Unsupported("ONNX cannot upgrade this model to opset ", to, ": ",
                      assertion == std::string_view::npos ? why : why.substr(assertion + 8));
  }
  graph.mutable_node()->Swap(converted.mutable_node());
  const std::set<std::string> initializers = InitializerNames(graph);
  for (const pb::TensorProto& tensor : converted.initializer()) {
    if (!initializers.contains(tensor.name())) *graph.add_initializer() = tensor;
  }
}

KnownValues LearnValues(const pb::ModelProto& with_data) {
  KnownValues known{InferValueTypes(with_data)};
  const auto learn = [&](const std::string& name, const pb::TensorProto& tensor, bool has_data) {
    const auto dtype = static_cast<DType>(tensor.data_type());
    known.types[name] = {dtype, {tensor.dims().begin(), tensor.dims().end()}};
    // A step reads one number for each axis, at most.
    if (has_data && dtype == DType::kF32 && tensor.dims_size() == 1 && tensor.dims(0) <= kMaxRank)
      known.constants[name] = ReadTensor(tensor);
  };
  for (const pb::TensorProto& tensor : with_data.graph().initializer())
    learn(tensor.name(), tensor, tensor.has_raw_data());
  for (const pb::NodeProto& node : with_data.graph().node()) {
    const pb::AttributeProto* value = FindAttribute(node.attribute(), "value");
    if (node.op_type() == "Constant" && IsStandardDomain(node.domain()) && value != nullptr)
      learn(node.output(0), value->t(), /*has_data=*/true);
  }
  return known;
}

}  // namespace

void UpgradeOpset(pb::ModelProto& model, const pb::ModelProto& with_data, int from, int to) {
  if (to < from || to > kNewestUpgrade) {
    throw InvalidInput(SpellOption("opset", absl::StrCat(to)),
                       " is out of range: the model has opset ", from,
                       ", and can be upgraded as far as ", kNewestUpgrade);
  }
  pb::GraphProto& graph = *model.mutable_graph();
  if (from < kOldestOpset) ConvertOldNodes(graph, with_data, std::min(to, kOldestOpset));
  if (to > kOldestOpset) {
    NameSource names(graph);
    UpgradeNodes(graph, std::max(from, kOldestOpset), to, LearnValues(with_data), names);
  }
  // From IR version 4 on, an initializer that is listed as an input is no constant.
  if (model.ir_version() < 4 && LeastIrVersion(to) >= 4) {
    const std::set<std::string> initializers = InitializerNames(graph);
    EraseIf(*graph.mutable_input(),
            [&](const auto& input) { return initializers.contains(input.name()); });
  }
  model.set_ir_version(std::max(model.ir_version(), LeastIrVersion(to)));
  for (pb::OperatorSetIdProto& import : *model.mutable_opset_import()) {
    if (IsStandardDomain(import.domain())) import.set_version(to);
  }
}

}  // namespace opf
