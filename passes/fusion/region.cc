#include "passes/fusion/region.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/graph/walk.h"

namespace opf {

bool IsLiteral(const Value* value) {
  return value->constant() != nullptr && value->constant()->elements() == 1;
}

Region Region::Of(std::vector<const Node*> nodes, Literals literals) {
  Region region{.nodes = std::move(nodes)};
  const absl::flat_hash_set<const Node*> members(region.nodes.begin(), region.nodes.end());
  absl::flat_hash_set<const Value*> seen;
  for (const Node* node : region.nodes) {
    for (Value* operand : node->operands) {
      if (literals == Literals::kInside && IsLiteral(operand)) continue;
      if (!members.contains(operand->producer) && seen.insert(operand).second) {
        region.inputs.push_back(operand);
      }
    }
    for (const auto& result : node->results) {
      const auto is_member = [&](const Node* user) { return members.contains(user); };
      if (!std::ranges::all_of(result->users, is_member)) region.outputs.push_back(result.get());
    }
  }
  // A GEMM's statistics and its own A come last, as a bound does, so that an epilogue's results
  // keep their numbers.
  std::ranges::stable_partition(region.outputs, [&](const Value* output) {
    const auto multiplies = [&](const Node* node) {
      return node->op == Op::kGemm && BeforeReshapes(node->operands[0]) == BeforeReshapes(output);
    };
    return output->producer->op != Op::kRowStatistics &&
           std::ranges::none_of(region.nodes, multiplies);
  });
  return region;
}

Region Region::OfBody(const Graph& body) {
  Region region{.inputs = body.inputs(), .outputs = body.outputs()};
  for (const Node& node : body.nodes()) {
    if (node.op != Op::kInput && node.op != Op::kConstant && node.op != Op::kReturn) {
      region.nodes.push_back(&node);
    }
  }
  return region;
}

Region Region::WithInput(Value* value) const {
  Region region = *this;
  region.inputs.push_back(value);
  return region;
}

int Region::InputIndex(const Value* value) const {
  const auto found = std::ranges::find(inputs, value);
  return found == inputs.end() ? -1 : static_cast<int>(found - inputs.begin());
}

const Value* Region::BeforeViews(const Value* value) const {
  while (InputIndex(value) < 0 && IsView(value->producer->op)) value = value->producer->operands[0];
  return value;
}

bool Region::IsWeight(int input) const { return std::ranges::count(weights, inputs[input]) > 0; }

bool Region::Unpacks() const { return std::ranges::count(nodes, Op::kUnpack, &Node::op) > 0; }

int64_t Region::stored_bytes() const {
  int64_t bytes = 0;
  for (const Value* output : outputs) bytes += output->type.bytes();
  return bytes;
}

Origins Region::origins() const {
  Origins all;
  for (const Node* node : nodes) Merge(all, node->origins);
  return all;
}

Node& Outline(Graph& graph, const Region& region, Node& before, EmitterKind emitter) {
  const auto body = std::make_shared<Graph>();
  absl::flat_hash_map<const Value*, Value*> inner;
  for (const Value* input : region.inputs) inner[input] = body->AddInput(input->type, input->name);
  for (const Node* node : region.nodes) {
    std::vector<Value*> operands;
    for (const Value* operand : node->operands) {
      Value*& copy = inner[operand];
      if (copy == nullptr)
        copy = body->InsertCopy(body->return_node(), *operand->producer, {}).result();
      operands.push_back(copy);
    }
    const Node& copy = body->InsertCopy(body->return_node(), *node, std::move(operands));
    for (size_t i = 0; i < node->results.size(); ++i)
      inner[node->results[i].get()] = copy.results[i].get();
  }
  std::vector<Type> types;
  for (const Value* output : region.outputs) {
    body->AddOutput(inner.at(output));
    types.push_back(output->type);
  }
  Node& fusion = graph.Insert(before, Op::kFusion, region.inputs, attr::Fusion{emitter, body},
                              types, region.origins());
  for (size_t i = 0; i < types.size(); ++i)
    Graph::ReplaceUses(region.outputs[i], fusion.results[i].get());
  return fusion;
}

}  // namespace opf
