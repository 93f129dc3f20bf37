// The operators that no lowering can express, because they hold graphs, take or give sequences and
// optionals, or give sizes that depend on data. Each is resolved while importing.
#pragma once

#include <map>
#include <string>

#include "frontend/import/node_importer.h"

namespace opf {

struct FlowNode {
  NodeImporter& importer;
  const OriginPtr& origin;
  Scope& scope;
  Items inputs;
  OnnxOp attributes;  // It has no inputs.

  Builder& builder() const { return importer.builder(); }
  bool has_input(size_t index) const {
    return index < inputs.size() && !inputs[index].is_omitted();
  }
  const Item& input(size_t index) const;
  Value* tensor(size_t index) const { return input(index).tensor(); }
  // The only element of a value, which may have to be computed first.
  template <class Lane = int64_t>
  Lane Number(Value* value) const {
    const Tensor& known = *importer.Know(value)->constant();
    if (known.elements() != 1) throw InvalidInput("expected one number, got ", known.type());
    return known.At<Lane>(0);
  }

  const pb::GraphProto& Subgraph(std::string_view name) const;
  Items Call(const pb::GraphProto& graph, Items arguments) const {
    return importer.ImportGraph(graph, origin, scope, std::move(arguments));
  }

  // The element at `index` on `axis`, without that axis.
  Value* Pick(Value* value, int64_t axis, Value* index) const;
  // Joins tensors along a new axis.
  Value* Stack(const Items& parts, int64_t axis) const;
};

// Returns an item for each output.
using FlowRule = Items (*)(FlowNode&);
using FlowRules = std::map<std::string, FlowRule>;

FlowRules ControlFlowRules();
FlowRules ContainerRules();
FlowRules SelectionRules();

// Null for an operator that is left to its lowering.
FlowRule FindFlowRule(const std::string& op_type, const Items& inputs);

}  // namespace opf
