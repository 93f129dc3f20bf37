#include "engine/staging/stages.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/sizes/counts.h"

namespace opf {
namespace {

bool IsCounted(const Value* value) { return std::ranges::any_of(value->shape(), HasCounts); }

// They are finished in the stage that counts them, so that the next has few sizes to take.
void AddCountedValues(const Question& question, std::vector<Value*>& values) {
  for (const Node& node : question.graph.nodes()) {
    std::ranges::copy_if(node.result_values(), std::back_inserter(values), [&](const Value* value) {
      return IsCounted(value) && question.is_read_later(value);
    });
  }
}

}  // namespace

void StageCutter::Hold(const std::vector<Value*>& values) {
  for (const Value* value : values) slots_.emplace(value, slots_.size());
}

ValueTest StageCutter::IsHeld() const {
  return [this](const Value* value) { return slots_.contains(value); };
}

std::vector<Value*> StageCutter::OutputsFor(const Question& question,
                                            std::vector<Value*> roots) const {
  if (!roots.empty()) AddCountedValues(question, roots);
  roots.push_back(question.value);
  const std::vector<const Node*> nodes = NodesBehind(roots, IsHeld());
  const absl::flat_hash_set<const Node*> members(nodes.begin(), nodes.end());
  const auto is_outside = [&](const Node* user) { return !members.contains(user); };
  // What constants alone give is better folded again in each stage that reads it.
  absl::flat_hash_set<const Value*> varying;
  const auto varies = [&](const Value* value) {
    return slots_.contains(value) || varying.contains(value);
  };
  std::vector<Value*> outputs;
  for (const Node* node : nodes) {
    const bool node_varies = std::ranges::any_of(node->operands, varies) ||
                             std::ranges::any_of(node->result_values(), IsCounted);
    for (Value* result : node->result_values()) {
      if (slots_.contains(result)) continue;
      if (node_varies) varying.insert(result);
      const bool is_live = node_varies && (std::ranges::any_of(result->users, is_outside) ||
                                           question.is_read_later(result));
      if (is_live || result == question.value) outputs.push_back(result);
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

StageGraph StageCutter::Cut(const Question& question, const std::vector<Value*>& counts) {
  if (!std::exchange(has_cut_, true)) Hold(question.graph.inputs());
  const std::vector<Value*> held = OutputsFor(question, counts);
  std::vector<Value*> outputs = counts;
  outputs.insert(outputs.end(), held.begin(), held.end());
  StageGraph stage = StageFor(outputs);
  Hold(held);
  stage.wiring.asked = slots_.at(question.value);
  return stage;
}

StageGraph StageCutter::Finish(const Graph& graph, std::span<Value* const> outputs,
                               std::vector<Value*> counts) {
  if (!std::exchange(has_cut_, true)) Hold(graph.inputs());
  counts.insert(counts.end(), outputs.begin(), outputs.end());
  return StageFor(counts);
}

StageGraph StageCutter::Finish(Graph graph) {
  if (has_cut_) return StageFor(graph.outputs());
  const Ints all = Range(0, std::ssize(graph.inputs()));
  return {std::move(graph), {.inputs = {all.begin(), all.end()}}};
}

}  // namespace opf
