#include "frontend/model/upgrade_steps.h"

#include <optional>
#include <set>
#include <utility>

#include "frontend/export/node_writer.h"
#include "frontend/model/normalize.h"
#include "frontend/tensors/tensor_proto.h"
#include "onnx/defs/schema.h"
#include "support/error.h"

namespace opf {
namespace {

// One node on its way up. The nodes that are added around it are written for the last opset.
class NodeUpgrade {
 public:
  NodeUpgrade(pb::NodeProto& node, int from, int to, const KnownValues& known, NameSource& names)
      : node(node), from(from), to(to), known_(known), names_(names) {}

  pb::NodeProto& node;
  const int from, to;

  void MoveTo(NodeList& nodes) && {
    for (pb::NodeProto& added : before_) nodes.Add(std::move(added));
    nodes.Add(std::move(node));
    for (pb::NodeProto& added : after_) nodes.Add(std::move(added));
  }

  std::string input(int index) const { return index < node.input_size() ? node.input(index) : ""; }
  void SetInput(int index, const std::string& name) {
    while (node.input_size() <= index) node.add_input();
    node.set_input(index, name);
  }
  Type TypeOf(const std::string& name) const {
    const auto found = known_.types.find(name);
    return found == known_.types.end() ? Type::Unranked(DType::kUnknown) : found->second;
  }
  const Tensor* ConstantOf(const std::string& name) const {
    const auto found = known_.constants.find(name);
    return found == known_.constants.end() ? nullptr : &found->second;
  }

  std::string Text(std::string_view name, std::string_view fallback) const {
    const pb::AttributeProto* attribute = FindAttribute(node.attribute(), name);
    return attribute == nullptr ? std::string(fallback) : attribute->s();
  }
  // Removes an attribute.
  std::optional<pb::AttributeProto> Take(std::string_view name) {
    const pb::AttributeProto* found = FindAttribute(node.attribute(), name);
    if (found == nullptr) return std::nullopt;
    pb::AttributeProto attribute = *found;
    EraseIf(*node.mutable_attribute(), [&](const auto& other) { return other.name() == name; });
    return attribute;
  }
  int64_t TakeInt(std::string_view name, int64_t fallback) {
    const auto attribute = Take(name);
    return attribute ? attribute->i() : fallback;
  }
  void SetText(const std::string& name, const std::string& text) {
    Take(name);
    SetAttribute(node, name, text);
  }

  std::string FreshName() { return names_.Fresh(absl::StrCat(kMadeUpPrefix, "upgrade")); }

  pb::NodeProto& AddBefore(const std::string& op_type, const std::vector<std::string>& inputs) {
    return *before_.Add() = MakeNode(op_type, inputs, FreshName());
  }
  std::string Compute(const std::string& op_type, const std::vector<std::string>& inputs) {
    return AddBefore(op_type, inputs).output(0);
  }
  // The added node takes over one of the node's outputs, which becomes its first input.
  pb::NodeProto& AddAfter(int output, const std::string& op_type, std::vector<std::string> inputs) {
    const std::string name = std::exchange(*node.mutable_output(output), FreshName());
    inputs.insert(inputs.begin(), node.output(output));
    return *after_.Add() = MakeNode(op_type, inputs, name);
  }

  std::string Constant(const Tensor& tensor) {
    pb::NodeProto& constant = AddBefore("Constant", {});
    pb::AttributeProto& value = *constant.add_attribute();
    value.set_name("value");
    value.set_type(pb::AttributeProto::TENSOR);
    StoreTensor(tensor, *value.mutable_t());
    return constant.output(0);
  }
  std::string Vector(const Ints& values) { return Constant(Tensor::Vector(values)); }

  // Makes `cast` convert its input to the type of the node's first input.
  std::string CastLikeInput(pb::NodeProto& cast) const {
    if (const DType dtype = TypeOf(input(0)).dtype; dtype != DType::kUnknown) {
      SetAttribute(cast, "to", static_cast<int64_t>(dtype));
    } else if (to >= 15) {
      cast.set_op_type("CastLike");
      cast.add_input(input(0));
    } else {
      throw Unsupported("the type of its input is not known");
    }
    return cast.output(0);
  }

  // Runs the node on its input as a matrix, and gives its result the input's shape.
  void RunOnRows(int64_t axis) {
    pb::NodeProto& restore = AddAfter(0, "Reshape", {Compute("Shape", {input(0)})});
    if (to >= 14) {
      SetAttribute(restore, "allowzero", int64_t{1});
    } else if (Product(TypeOf(input(0)).shape) == 0) {
      // An older Reshape cannot say "zero", but an empty input is its own result.
      restore = MakeNode("Identity", {input(0)}, restore.output(0));
    }
    pb::NodeProto& flatten = AddBefore("Flatten", {input(0)});
    SetAttribute(flatten, "axis", axis);
    SetInput(0, flatten.output(0));
  }

  void MoveIntsToInput(std::string_view name, int index) {
    const auto attribute = Take(name);
    if (attribute && (!attribute->ints().empty() || name != "axes"))
      SetInput(index, Vector({attribute->ints().begin(), attribute->ints().end()}));
  }
  void MoveNumberToInput(std::string_view name, int index) {
    if (const auto attribute = Take(name)) {
      const std::string number = Constant(Tensor::Scalar(DType::kF32, attribute->f()));
      const bool fits = TypeOf(input(0)).dtype == DType::kF32;
      SetInput(index, fits ? number : CastLikeInput(AddBefore("Cast", {number})));
    }
  }

 private:
  const KnownValues& known_;
  NameSource& names_;
  NodeList before_, after_;
};

// With spatial=0, each position of each channel has statistics of its own.
void BatchNormalization9(NodeUpgrade& up) {
  if (up.TakeInt("spatial", 1) != 0) return;
  for (int i = 1; i < up.node.input_size(); ++i)
    up.SetInput(i, up.Compute("Reshape", {up.input(i), up.Vector({-1})}));
  up.RunOnRows(1);
}

void BatchNormalization14(NodeUpgrade& up) {
  auto& outputs = *up.node.mutable_output();
  while (outputs.size() > 1 && outputs.rbegin()->empty()) outputs.RemoveLast();
  if (outputs.size() > 1) throw Unsupported("its outputs for training have no newer form");
}

// The batch axis of opset 8 becomes a second Scan, around the first.
void Scan9(NodeUpgrade& up) {
  if (!up.input(0).empty()) throw Unsupported("no newer Scan takes sequence lengths");
  up.node.mutable_input()->erase(up.node.input().begin());
  if (auto directions = up.Take("directions"))
    (*up.node.add_attribute() = *directions).set_name("scan_input_directions");
  pb::NodeProto sample = up.node;
  sample.clear_name();
  up.node.clear_attribute();
  SetAttribute(up.node, "num_scan_inputs", int64_t{up.node.input_size()});
  pb::AttributeProto& body = *up.node.add_attribute();
  body.set_name("body");
  body.set_type(pb::AttributeProto::GRAPH);
  pb::GraphProto& graph = *body.mutable_g();
  graph.set_name("sample");
  for (std::string& name : *sample.mutable_input())
    graph.add_input()->set_name(name = up.FreshName());
  for (std::string& name : *sample.mutable_output())
    graph.add_output()->set_name(name = up.FreshName());
  *graph.add_node() = std::move(sample);
}

void Upsample9(NodeUpgrade& up) {
  const auto scales = up.Take("scales");
  if (!scales) return;
  const std::vector<double> values(scales->floats().begin(), scales->floats().end());
  up.SetInput(1, up.Constant(Tensor::Of(DType::kF32, {std::ssize(values)}, values)));
}

void Slice10(NodeUpgrade& up) {
  up.MoveIntsToInput("starts", 1);
  up.MoveIntsToInput("ends", 2);
  up.MoveIntsToInput("axes", 3);
}

// The mask becomes a bool.
void Dropout10(NodeUpgrade& up) {
  if (up.node.output_size() > 1 && !up.node.output(1).empty())
    up.CastLikeInput(up.AddAfter(1, "Cast", {}));
}

void Dropout12(NodeUpgrade& up) {
  if (const auto ratio = up.Take("ratio"))
    up.SetInput(1, up.Constant(Tensor::Scalar(DType::kF32, ratio->f())));
}

void Clip11(NodeUpgrade& up) {
  up.MoveNumberToInput("min", 1);
  up.MoveNumberToInput("max", 2);
}

void Pad11(NodeUpgrade& up) {
  up.MoveIntsToInput("pads", 1);
  up.MoveNumberToInput("value", 2);
}

bool MayAddElements(const Type& type, const std::vector<double>& scales) {
  if (type.rank() != std::ssize(scales)) return true;
  return !std::ranges::equal(type.shape, scales, [](const Dim& size, double scale) {
    if (scale <= 1 || !size.is_constant()) return scale <= 1;
    const auto old = static_cast<double>(size.constant());
    return RoundTo(DType::kF32, old * scale) < old + 1;
  });
}

// In opset 10 an axis that shrinks rounds up, and one that grows rounds down. Where the scales may
// do both, one Resize shrinks and a second grows.
void Resize11(NodeUpgrade& up) {
  const std::string scales = up.input(1);
  up.SetInput(1, up.to < 13 ? up.Constant(Tensor(DType::kF32, {0})) : "");
  up.SetInput(2, scales);
  up.SetText("coordinate_transformation_mode", "asymmetric");
  if (up.Text("mode", "nearest") != "nearest") return;
  bool may_grow = true;
  bool may_shrink = up.from == 10;  // Upsample only grows.
  if (const Tensor* constant = up.ConstantOf(scales)) {
    const std::vector<double> numbers = constant->ToVector<double>();
    may_grow = std::ranges::any_of(numbers, [](double scale) { return scale > 1; });
    may_shrink = std::ranges::any_of(numbers, [](double scale) { return scale < 1; });
    // The second Resize would keep the shape, which makes it a copy.
    if (may_grow && may_shrink && !MayAddElements(up.TypeOf(up.input(0)), numbers))
      throw Unsupported("one of its scales shrinks an axis, and another is too near 1 to grow one");
  }
  if (may_grow && may_shrink) {
    const std::string one = up.Constant(Tensor::Scalar(DType::kF32, 1));
    pb::NodeProto& shrink =
        up.AddBefore("Resize", {up.input(0), up.input(1), up.Compute("Min", {scales, one})});
    *shrink.mutable_attribute() = up.node.attribute();
    SetAttribute(shrink, "nearest_mode", std::string("ceil"));
    up.SetInput(0, shrink.output(0));
    up.SetInput(2, up.Compute("Max", {scales, one}));
  }
  up.SetText("nearest_mode", may_grow ? "floor" : "ceil");
}

void Resize13(NodeUpgrade& up) {
  if (!up.input(3).empty()) up.SetInput(2, "");
  // This mode lay half a pixel beyond half_pixel. Runtimes still take it where nothing replaces it.
  if (up.Text("coordinate_transformation_mode", "") == "tf_half_pixel_for_nn" &&
      up.Text("mode", "nearest") == "nearest" && up.Text("nearest_mode", "") == "floor") {
    up.SetText("coordinate_transformation_mode", "half_pixel");
    up.SetText("nearest_mode", "round_prefer_ceil");
  }
}

// These took everything from `axis` on as one row.
void Softmax13(NodeUpgrade& up) {
  const Type type = up.TypeOf(up.input(0));
  const int64_t axis = up.TakeInt("axis", 1);
  const int64_t first = axis < 0 ? axis + type.rank() : axis;
  const bool is_one_axis = axis == -1 || (first >= 0 && first < type.rank() &&
                                          Product(std::span(type.shape).subspan(first + 1)) == 1);
  if (!is_one_axis) up.RunOnRows(axis);
  SetAttribute(up.node, "axis", is_one_axis && first != type.rank() - 1 ? axis : -1);
}

void AxesAsInput(NodeUpgrade& up) { up.MoveIntsToInput("axes", 1); }

void Split18(NodeUpgrade& up) {
  if (!up.input(1).empty()) return;
  if (up.node.input_size() > 1) up.node.mutable_input()->RemoveLast();
  SetAttribute(up.node, "num_outputs", int64_t{up.node.output_size()});
}

void Dft20(NodeUpgrade& up) {
  up.SetInput(2, up.Constant(Tensor::Vector({up.TakeInt("axis", 1)}).Reshaped({})));
}

void GridSample20(NodeUpgrade& up) {
  const std::string mode = up.Text("mode", "");
  if (mode == "bilinear" || mode == "bicubic") up.SetText("mode", mode.substr(2));
}

// The scale and the bias were one for each group, and become one for each channel.
void GroupNormalization21(NodeUpgrade& up) {
  const std::string channels =
      up.Compute("Gather", {up.Compute("Shape", {up.input(0)}), up.Vector({1})});
  for (const int i : {1, 2}) {
    const std::string repeats = up.Compute("Div", {channels, up.Compute("Shape", {up.input(i)})});
    const std::string column = up.Compute("Unsqueeze", {up.input(i), up.Vector({1})});
    const std::string repeated = up.Compute("Expand", {column, repeats});
    up.SetInput(i, up.Compute("Reshape", {repeated, up.Vector({-1})}));
  }
  if (up.TypeOf(up.input(0)).dtype == DType::kF64)
    SetAttribute(up.node, "stash_type", static_cast<int64_t>(DType::kF64));
}

void RmsNormalization23(NodeUpgrade& up) {
  if (up.node.output_size() == 1) up.node.set_op_type("RMSNormalization");
}

struct UpgradeStep {
  int opset;  // The first that has the new form.
  std::set<std::string_view> op_types;
  void (*apply)(NodeUpgrade&);
};

// In order of their opsets. All other new versions only add types, inputs or attributes.
const std::vector<UpgradeStep>& UpgradeSteps() {
  static const std::vector<UpgradeStep> kSteps = {
      {9, {"BatchNormalization"}, BatchNormalization9},
      {9, {"Scan"}, Scan9},
      {9, {"Upsample"}, Upsample9},
      {10, {"Dropout"}, Dropout10},
      {10, {"Slice"}, Slice10},
      {10, {"TopK"}, [](NodeUpgrade& up) { up.SetInput(1, up.Vector({up.TakeInt("k", 0)})); }},
      {10, {"Upsample"}, [](NodeUpgrade& up) { up.node.set_op_type("Resize"); }},
      {11, {"Clip"}, Clip11},
      {11, {"Pad"}, Pad11},
      {11, {"Resize"}, Resize11},
      {11, {"Scatter"}, [](NodeUpgrade& up) { up.node.set_op_type("ScatterElements"); }},
      {12, {"Dropout"}, Dropout12},
      {13, {"Hardmax", "LogSoftmax", "Softmax"}, Softmax13},
      {13, {"ReduceSum", "Squeeze", "Unsqueeze"}, AxesAsInput},
      {13, {"Resize"}, Resize13},
      {13, {"Split"}, [](NodeUpgrade& up) { up.MoveIntsToInput("split", 1); }},
      {14, {"BatchNormalization"}, BatchNormalization14},
      {16,
       {"RoiAlign"},
       [](NodeUpgrade& up) { up.SetText("coordinate_transformation_mode", "output_half_pixel"); }},
      {18,
       {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
        "ReduceMin", "ReduceProd", "ReduceSumSquare"},
       AxesAsInput},
      {18, {"Split"}, Split18},
      {20, {"DFT"}, Dft20},
      {20, {"GridSample"}, GridSample20},
      {21, {"GroupNormalization"}, GroupNormalization21},
      {23, {"SimplifiedLayerNormalization"}, RmsNormalization23},
  };
  return kSteps;
}

bool TakesType(const pb::OpSchema* schema, DType dtype) {
  if (schema == nullptr || schema->inputs().empty() || !IsComputable(dtype)) return true;
  pb::TypeProto type;
  type.mutable_tensor_type()->set_elem_type(static_cast<int>(dtype));
  return schema->inputs()[0].GetTypes().contains(pb::Utils::DataTypeUtils::ToType(type));
}

void UpgradeNode(NodeUpgrade& up) {
  // ONNX Runtime has these in the standard domain, in opsets that lack them.
  static const std::set<std::string_view> kEarly = {"LayerNormalization", "ThresholdedRelu",
                                                    "SimplifiedLayerNormalization"};
  const pb::NodeProto& node = up.node;
  const pb::OpSchema* old = pb::OpSchemaRegistry::Schema(node.op_type(), up.from);
  if (old == nullptr && !kEarly.contains(node.op_type()))
    throw Unsupported("opset ", up.from, " has no operator ", Quoted(node.op_type()));
  const DType dtype = up.TypeOf(up.input(0)).dtype;
  for (const UpgradeStep& step : UpgradeSteps()) {
    const bool is_due = (up.from < step.opset || old == nullptr) && step.opset <= up.to;
    if (is_due && step.op_types.contains(node.op_type())) step.apply(up);
  }
  if (TakesType(old, dtype) &&
      !TakesType(pb::OpSchemaRegistry::Schema(node.op_type(), up.to), dtype))
    throw Unsupported(node.op_type(), " no longer takes ", dtype);
}

}  // namespace

void UpgradeNodes(pb::GraphProto& graph, int from, int to, const KnownValues& known,
                  NameSource& names) {
  for (pb::NodeProto& node : std::exchange(*graph.mutable_node(), {})) {
    ForEachSubgraph(&node,
                    [&](pb::GraphProto& inner) { UpgradeNodes(inner, from, to, known, names); });
    CheckAgainstSchema(node, from);
    const std::string name = DisplayName(node);
    NodeUpgrade upgrade(node, from, to, known, names);
    try {
      if (IsStandardDomain(node.domain())) UpgradeNode(upgrade);
    } catch (const Error& error) {
      throw error.Within("node ", Quoted(name), " cannot be upgraded to opset ", to);
    }
    std::move(upgrade).MoveTo(*graph.mutable_node());
  }
}

bool MeansTheSame(const pb::NodeProto& node, int written, int wanted) {
  const bool is_standard = IsStandardDomain(node.domain());
  const auto schema = [&](int version) {
    return pb::OpSchemaRegistry::Schema(node.op_type(), version, is_standard ? "" : node.domain());
  };
  if (schema(wanted) == nullptr) return false;
  if (schema(wanted) == schema(written)) return true;
  const auto lies_between = [&](const UpgradeStep& step) {
    return wanted < step.opset && step.opset <= written && step.op_types.contains(node.op_type());
  };
  if (!is_standard || wanted < kOldestOpset || written < wanted ||
      std::ranges::any_of(UpgradeSteps(), lies_between)) {
    return false;
  }
  try {
    schema(wanted)->Verify(node);
  } catch (const std::runtime_error&) {
    return false;  // It has an input or an attribute that came later.
  }
  return true;
}

}  // namespace opf
