#include "frontend/precision/dataflow.h"

#include "frontend/tensors/tensor_proto.h"

namespace opf {

bool Dataflow::Step::MovesData() const {
  return Is({"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
             "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu",
             "Unsqueeze"});
}

Dataflow::Dataflow(const SourceModel& model, const Measurements* measured)
    : model_(model), measured_(measured) {
  for (const Port& input : model.inputs()) {
    Flow* flow = Define(input.name, input.type.dtype);
    if (flow != nullptr && input.default_value.dtype() == DType::kF32)
      flow->range.Include(ValueRange::Of(input.default_value));
  }
  AddGraph(model.proto().graph());
}

const Dataflow::Flow* Dataflow::Find(const std::string& name) const {
  const auto found = flows_.find(name);
  return found == flows_.end() ? nullptr : &found->second;
}

Dataflow::Flow* Dataflow::Define(const std::string& name, DType dtype) {
  if (dtype == DType::kUnknown) untyped_.insert(name);
  if (dtype != DType::kF32) return nullptr;
  Flow& flow = flows_[name];
  flow.name = name;
  if (measured_ != nullptr && measured_->contains(name)) {
    flow.measured = &measured_->at(name);
    flow.range = flow.measured->range;
  }
  return &flow;
}

ValueRange Dataflow::RangeOf(const std::string& name) const {
  if (const Flow* flow = Find(name)) return flow->range;
  return measured_ != nullptr && measured_->contains(name) ? measured_->at(name).range
                                                           : ValueRange();
}

void Dataflow::AddGraph(const pb::GraphProto& graph) {
  for (const pb::TensorProto& tensor : graph.initializer()) {
    // The default of an input is no constant.
    if (flows_.contains(tensor.name()) || tensor.data_type() != pb::TensorProto::FLOAT) continue;
    Flow& flow = *Define(tensor.name(), DType::kF32);
    const auto taken = model_.initializers().find(tensor.name());
    flow.constant = taken == model_.initializers().end() ? ReadTensor(tensor) : taken->second;
    flow.range = ValueRange::Of(flow.constant);
  }
  for (const auto& sparse : graph.sparse_initializer()) untyped_.insert(sparse.values().name());
  for (const pb::NodeProto& node : graph.node()) AddNode(node);
  for (const pb::ValueInfoProto& output : graph.output()) {
    if (flows_.contains(output.name())) flows_[output.name()].is_output = true;
  }
}

void Dataflow::AddBody(const pb::NodeProto& holder, const pb::GraphProto& body) {
  const int skipped = holder.op_type() == "Loop" ? 1 : 0;
  for (int i = 0; i < body.input_size(); ++i) {
    const std::string& name = body.input(i).name();
    Flow* flow = Define(name, model_.InferredType(name).dtype);
    if (flow == nullptr) continue;
    // It holds the node's operand, or what the iteration before gave.
    if (i < holder.input_size()) flow->range.Include(RangeOf(holder.input(i)));
    if (i >= skipped && i - skipped < body.output_size())
      flow->range.Include(RangeOf(body.output(i - skipped).name()));
  }
  AddGraph(body);
}

void Dataflow::AddNode(const pb::NodeProto& node) {
  if (IsControlFlow(node))
    ForEachSubgraph(node, [&](const pb::GraphProto& body) { AddBody(node, body); });
  Step& step = steps_.emplace_back(&node);
  if (IsStandardDomain(node.domain())) step.op_type = node.op_type();
  for (const std::string& name : node.input()) {
    Flow* flow = step.inputs.emplace_back(flows_.contains(name) ? &flows_[name] : nullptr);
    if (flow != nullptr) step.operands.emplace_back(flow)->readers.push_back(&step);
    step.has_unknown_types |= untyped_.contains(name);
  }
  for (int i = 0; i < node.output_size(); ++i) {
    const std::string& name = node.output(i);
    Flow* flow = name.empty() ? nullptr : Define(name, model_.InferredType(name).dtype);
    step.has_unknown_types |= untyped_.contains(name);
    if (step.outputs.emplace_back(flow) == nullptr) continue;
    step.results.emplace_back(flow)->producer = &step;
    if (flow->measured == nullptr) flow->range = EstimateRange(step, i);
  }
}

// Enough to follow a huge constant, such as a mask's, to where it is used.
ValueRange Dataflow::EstimateRange(const Step& step, int output) const {
  ValueRange range;
  const pb::AttributeProto* value = FindAttribute(step.node->attribute(), "value");
  if (value != nullptr && value->t().data_type() == pb::TensorProto::FLOAT)
    range = ValueRange::Of(ReadTensor(value->t()));
  if (step.MovesData() ||
      step.Is({"Add", "Sub", "Mul", "Sum", "Min", "Max", "Where", "ScatterND", "Cast"})) {
    for (const Flow* operand : step.operands) range.Include(operand->range);
  }
  const int index = output + (step.Is({"Loop"}) ? 1 : 0);
  ForEachSubgraph(*step.node, [&](const pb::GraphProto& body) {
    if (index < body.output_size()) range.Include(RangeOf(body.output(index).name()));
  });
  return range;
}

}  // namespace opf
