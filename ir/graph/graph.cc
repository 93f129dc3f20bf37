#include "ir/graph/graph.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "support/error.h"

namespace opf {
namespace {

void DropUse(Value* value, const Node* user) {
  // Nodes die in about the reverse of the order in which they were made.
  auto use = std::ranges::find(value->users | std::views::reverse, user);
  *use = value->users.back();
  value->users.pop_back();
}

bool IsDead(const Node& node) {
  return node.op != Op::kInput && node.op != Op::kReturn &&
         std::ranges::all_of(node.results, [](const auto& value) { return value->users.empty(); });
}

}  // namespace

void Merge(Origins& into, const Origins& more) {
  for (const auto& origin : more) {
    const auto alike = std::ranges::equal_range(into, origin->position, {}, &Origin::position);
    if (std::ranges::find(alike, origin) == alike.end()) into.insert(alike.end(), origin);
  }
}

std::vector<std::string> Names(const Origins& origins) {
  std::vector<std::string> names;
  names.reserve(origins.size());
  for (const auto& origin : origins) names.push_back(origin->name);
  return names;
}

std::string Describe(const Origins& origins) {
  if (origins.empty()) return "an unnamed node";
  if (origins.size() == 1) {
    return absl::StrCat("node ", Quoted(origins[0]->name), " (", origins[0]->op_type, ")");
  }
  std::vector<std::string> names = Names(origins);
  for (std::string& name : names) name = Quoted(name);
  return absl::StrCat("nodes ", absl::StrJoin(names, ", "));
}

const Tensor* Value::constant() const {
  const auto* constant = std::get_if<attr::Constant>(&producer->attributes);
  return constant != nullptr ? &constant->tensor : nullptr;
}

const Graph* Node::body() const {
  if (op == Op::kComposite) return composite().body.get();
  return op == Op::kFusion ? fusion().body.get() : nullptr;
}

const Origin* Node::spelling() const {
  if (op == Op::kComposite) return composite().spelling.get();
  return op == Op::kOpaque ? opaque().spelling.get() : nullptr;
}

std::vector<Value*> Node::result_values() const {
  std::vector<Value*> values;
  values.reserve(results.size());
  for (const auto& value : results) values.push_back(value.get());
  return values;
}

std::vector<Type> Node::result_types() const {
  std::vector<Type> types;
  types.reserve(results.size());
  for (const auto& value : results) types.push_back(value->type);
  return types;
}

Graph::Graph() {
  nodes_.emplace_back().op = Op::kReturn;
  nodes_.back().position = nodes_.begin();
}

Graph Graph::Copy() const {
  Graph graph;
  absl::flat_hash_map<const Value*, Value*> copies;
  for (const Value* input : inputs_) copies[input] = graph.AddInput(input->type, input->name);
  for (const Node& node : nodes_) {
    if (node.op == Op::kInput || node.op == Op::kReturn) continue;
    std::vector<Value*> operands = node.operands;
    for (Value*& operand : operands) operand = copies.at(operand);
    const Node& copy = graph.InsertCopy(graph.return_node(), node, std::move(operands));
    for (size_t i = 0; i < node.results.size(); ++i)
      copies[node.results[i].get()] = copy.results[i].get();
  }
  for (const Value* output : outputs()) graph.AddOutput(copies.at(output));
  return graph;
}

Value* Graph::AddInput(Type type, std::string name) {
  Node& before = inputs_.empty() ? nodes_.front() : *std::next(inputs_.back()->producer->position);
  Value* input = Insert(before, Op::kInput, {}, {}, {std::move(type)}, {}).result();
  input->name = std::move(name);
  inputs_.push_back(input);
  return input;
}

void Graph::AddOutput(Value* value) {
  return_node().operands.push_back(value);
  value->users.push_back(&return_node());
}

std::vector<Value*> Graph::TakeOutputs(int64_t count) {
  std::vector<Value*>& all = return_node().operands;
  const std::vector<Value*> taken(all.begin(), all.begin() + count);
  all.erase(all.begin(), all.begin() + count);
  for (Value* value : taken) DropUse(value, &return_node());
  return taken;
}

Node& Graph::Insert(Node& before, Op op, std::vector<Value*> operands, Attributes attributes,
                    const std::vector<Type>& types, Origins origins) {
  const auto position = nodes_.emplace(before.position);
  Node& node = *position;
  node.op = op;
  node.id = next_id_++;
  node.operands = std::move(operands);
  node.attributes = std::move(attributes);
  node.origins = std::move(origins);
  node.position = position;
  for (Value* operand : node.operands) operand->users.push_back(&node);
  for (const Type& type : types) {
    node.results.push_back(std::make_unique<Value>(Value{.type = type, .producer = &node}));
  }
  return node;
}

Node& Graph::InsertCopy(Node& before, const Node& node, std::vector<Value*> operands) {
  Node& copy = Insert(before, node.op, std::move(operands), node.attributes, node.result_types(),
                      node.origins);
  copy.role = node.role;
  for (size_t i = 0; i < node.results.size(); ++i) copy.results[i]->name = node.results[i]->name;
  return copy;
}

void Graph::SetOperand(Node& node, size_t index, Value* value) {
  DropUse(node.operands[index], &node);
  node.operands[index] = value;
  value->users.push_back(&node);
}

void Graph::ReplaceUses(Value* old_value, Value* new_value) {
  for (Node* user : std::exchange(old_value->users, {})) {
    *std::ranges::find(user->operands, old_value) = new_value;
    new_value->users.push_back(user);
  }
  if (new_value->name.empty()) new_value->name = std::exchange(old_value->name, {});
}

void Graph::EraseIfDead(Node& node) {
  std::vector<Node*> dead;
  if (IsDead(node)) dead.push_back(&node);
  while (!dead.empty()) {
    Node* next = dead.back();
    dead.pop_back();
    for (Value* operand : next->operands) {
      DropUse(operand, next);
      if (IsDead(*operand->producer)) dead.push_back(operand->producer);
    }
    nodes_.erase(next->position);
  }
}

void Graph::Sort() {
  absl::flat_hash_set<const Node*> placed;
  absl::flat_hash_set<const Node*> moved;
  const auto is_late = [&](const Value* operand) { return !placed.contains(operand->producer); };
  for (auto next = nodes_.begin(); next != nodes_.end();) {
    const auto late = std::ranges::find_if(next->operands, is_late);
    if (late == next->operands.end()) {
      placed.insert(&*next++);
    } else {
      const auto needed = (*late)->producer->position;
      if (!moved.insert(&*needed).second)
        throw InternalError(Describe(needed->origins), " needs its own result");
      nodes_.splice(next, nodes_, needed);
      next = needed;
    }
  }
}

void Graph::EraseDeadNodes() {
  for (auto after = return_node().position; after != nodes_.begin();) {
    Node& node = *std::prev(after);
    if (IsDead(node)) {
      EraseIfDead(node);
    } else {
      --after;
    }
  }
}

}  // namespace opf
