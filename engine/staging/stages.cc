#include "engine/staging/stages.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace opf {

void StageCutter::Hold(const std::vector<Value*>& values) {
  for (const Value* value : values) slots_.emplace(value, slots_.size());
}

ValueTest StageCutter::IsHeld() const {
  return [this](const Value* value) { return slots_.contains(value); };
}

std::vector<Value*> StageCutter::OutputsFor(const Question& question) const {
  const std::vector<const Node*> nodes = NodesBehind(question.values, IsHeld());
  const absl::flat_hash_set<const Node*> members(nodes.begin(), nodes.end());
  const auto is_outside = [&](const Node* user) { return !members.contains(user); };
  // What constants alone give is better folded again in each stage that reads it.
  absl::flat_hash_set<const Value*> varying;
  const auto varies = [&](const Value* value) {
    return slots_.contains(value) || varying.contains(value);
  };
  std::vector<Value*> outputs;
  for (const Node* node : nodes) {
    const bool node_varies = std::ranges::any_of(node->operands, varies);
    for (Value* result : node->result_values()) {
      if (slots_.contains(result)) continue;
      if (node_varies) varying.insert(result);
      const bool is_live = node_varies && (std::ranges::any_of(result->users, is_outside) ||
                                           question.is_read_later(result));
      if (is_live || std::ranges::count(question.values, result) > 0) outputs.push_back(result);
    }
  }
  return outputs;
}

StageGraph StageCutter::StageFor(const std::vector<Value*>& outputs) const {
  Subgraph part = Extract(outputs, IsHeld());
  StageGraph stage{std::move(part.graph), {}};
  for (const Value* input : part.inputs) stage.wiring.inputs.push_back(slots_.at(input));
  return stage;
}

StageGraph StageCutter::Cut(const Question& question) {
  if (!std::exchange(has_cut_, true)) Hold(question.graph.inputs());
  const std::vector<Value*> outputs = OutputsFor(question);
  StageGraph stage = StageFor(outputs);
  Hold(outputs);
  for (const Value* value : question.values) stage.wiring.asked.push_back(slots_.at(value));
  if (question.sizer != nullptr) {
    stage.wiring.sizer = question.sizer->host().function;
    Hold(question.sizer->result_values());
  }
  return stage;
}

StageGraph StageCutter::Finish(Graph graph) {
  if (has_cut_) return StageFor(graph.outputs());
  const Ints all = Range(0, std::ssize(graph.inputs()));
  return {std::move(graph), {.inputs = {all.begin(), all.end()}}};
}

}  // namespace opf
