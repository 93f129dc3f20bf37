#include "ir/graph/subgraph.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/sizes/counts.h"

namespace opf {

std::vector<const Node*> NodesBehind(const std::vector<Value*>& values, const ValueTest& is_given) {
  std::vector<const Node*> nodes;
  absl::flat_hash_set<const Node*> seen;
  std::vector<Value*> pending = values;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (is_given(value) || !seen.insert(value->producer).second) continue;
    const Node* node = nodes.emplace_back(value->producer);
    pending.insert(pending.end(), node->operands.begin(), node->operands.end());
  }
  std::ranges::sort(nodes, {}, &Node::id);
  return nodes;
}

absl::flat_hash_set<const Node*> FindNodesOfData(const std::vector<Value*>& values) {
  absl::flat_hash_set<const Node*> found;
  const auto is_found = [&](const Value* value) { return found.contains(value->producer); };
  for (const Node* node : NodesBehind(values, [](const Value*) { return false; })) {
    const Op op = node->op;
    if (op == Op::kInput || op == Op::kOpaque || op == Op::kSeed || op == Op::kLoop ||
        (op == Op::kDims && std::ranges::any_of(node->dims().values, HasCounts)) ||
        std::ranges::any_of(node->operands, is_found)) {
      found.insert(node);
    }
  }
  return found;
}

Subgraph Extract(const std::vector<Value*>& outputs, const ValueTest& is_given) {
  Subgraph part;
  absl::flat_hash_map<const Value*, Value*> copies;
  const auto copy_of = [&](const Value* value) {
    Value*& copy = copies[value];
    if (copy == nullptr) {
      copy = part.graph.AddInput(value->type, value->name);
      part.inputs.push_back(value);
    }
    return copy;
  };
  for (const Node* node : NodesBehind(outputs, is_given)) {
    std::vector<Value*> operands;
    operands.reserve(node->operands.size());
    for (const Value* operand : node->operands) operands.push_back(copy_of(operand));
    const Node& copy = part.graph.InsertCopy(part.graph.return_node(), *node, std::move(operands));
    for (size_t i = 0; i < node->results.size(); ++i) {
      const Value* result = node->results[i].get();
      if (!is_given(result)) copies[result] = copy.results[i].get();
    }
  }
  for (const Value* output : outputs) part.graph.AddOutput(copy_of(output));
  return part;
}

}  // namespace opf
