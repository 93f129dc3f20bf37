#include "frontend/flow/flow.h"

#include "frontend/lowerings/families.h"

namespace opf {

const Item& FlowNode::input(size_t index) const {
  if (!has_input(index)) throw InvalidInput("its input ", index, " is missing");
  return inputs[index];
}

const pb::GraphProto& FlowNode::Subgraph(std::string_view name) const {
  for (const pb::AttributeProto& attribute : origin->proto->attribute()) {
    if (attribute.name() == name && attribute.has_g()) return attribute.g();
  }
  throw InvalidInput("its attribute ", Quoted(name), " is missing");
}

Value* FlowNode::Pick(Value* value, int64_t axis, Value* index) const {
  return importer.Apply("Gather", {value, index}, importer.Sized(value).Axis(axis));
}

Value* FlowNode::Stack(const Items& parts, int64_t axis) const {
  std::vector<Value*> slices;
  for (const Item& part : parts) slices.push_back(Unsqueeze(importer.Sized(part.tensor()), {axis}));
  return importer.Apply("Concat", slices, builder().Wrap(slices.at(0)).Axis(axis));
}

FlowRule FindFlowRule(const std::string& op_type, const Items& inputs) {
  static const FlowRules kRules = [] {
    FlowRules rules = ControlFlowRules();
    rules.merge(ContainerRules());
    rules.merge(SelectionRules());
    return rules;
  }();
  if (op_type == "Identity" && !inputs.empty() && inputs[0].is_container()) {
    return [](FlowNode& node) { return node.inputs; };
  }
  const auto found = kRules.find(op_type);
  return found == kRules.end() ? nullptr : found->second;
}

}  // namespace opf
