#include "ir/graph/loop.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "support/error.h"

namespace opf {
namespace {

bool HasComputableTypes(const Node& node) {
  const auto is_computable = [](const auto& value) {
    return value->type.has_shape && IsComputable(value->dtype());
  };
  return std::ranges::all_of(node.operands, is_computable) &&
         std::ranges::all_of(node.results, is_computable);
}

// Each iteration draws its own numbers.
Value* SeedOfIteration(Graph& body, Value* seed, const Origins& origins) {
  Builder builder(body, body.return_node(), origins);
  return Apply(Op::kPhilox, Cast(builder.Wrap(body.inputs()[0]), DType::kU64), builder.Wrap(seed));
}

}  // namespace

LoopTracer::LoopTracer(Builder& builder, std::vector<Value*> first_state)
    : builder_(builder), first_state_(std::move(first_state)) {
  const auto add = [&](const Type& type) {
    stand_ins_.push_back(
        builder_.EmitNode(Op::kOpaque, {}, attr::Opaque{"it is a loop's state"}, {type}).result());
  };
  add({DType::kI64, {}});
  for (const Value* value : first_state_) add(value->type);
}

std::optional<std::vector<Expr>> LoopTracer::Finish(const std::vector<Value*>& outputs,
                                                    const Dim& trips, bool has_condition,
                                                    const ValueTest& stays_outside) const {
  const size_t states = first_state_.size();
  std::vector<Type> types;
  for (const Value* output : outputs) {
    Type& type = types.emplace_back(output->type);
    if (!type.has_shape || !IsComputable(type.dtype)) return std::nullopt;
    if (types.size() <= states && type != first_state_[types.size() - 1]->type) return std::nullopt;
    if (types.size() > states) type.shape.insert(type.shape.begin(), trips);
  }
  // What constants alone give goes into the body too, where it counts as weights.
  const absl::flat_hash_set<const Node*> of_data = FindNodesOfData(outputs);
  const int last_id = stand_ins_.back()->producer->id;
  const auto is_given = [&](const Value* value) {
    const Node& node = *value->producer;
    return node.op == Op::kSeed || (node.id <= last_id && of_data.contains(&node)) ||
           (stays_outside && stays_outside(value));
  };
  Graph body;
  absl::flat_hash_map<const Value*, Value*> copies;
  for (const Value* value : stand_ins_) copies[value] = body.AddInput(value->type);
  std::vector<Value*> operands = first_state_;
  const auto copy_of = [&](Value* value) {
    if (const auto found = copies.find(value); found != copies.end()) return found->second;
    operands.push_back(value);
    Value* input = body.AddInput(value->type);
    const Node& source = *value->producer;
    const bool is_own_seed = source.op == Op::kSeed && source.id > last_id;
    return copies[value] = is_own_seed ? SeedOfIteration(body, input, source.origins) : input;
  };
  for (const Node* node : NodesBehind(outputs, is_given)) {
    if (!HasComputableTypes(*node)) return std::nullopt;
    std::vector<Value*> own;
    std::ranges::transform(node->operands, std::back_inserter(own), copy_of);
    const Node& copy = body.InsertCopy(body.return_node(), *node, std::move(own));
    for (size_t i = 0; i < copy.results.size(); ++i)
      copies[node->results[i].get()] = copy.results[i].get();
  }
  for (Value* output : outputs) body.AddOutput(copy_of(output));
  const attr::Loop loop{trips, static_cast<int64_t>(states), has_condition,
                        std::make_shared<Graph>(std::move(body))};
  std::vector<Expr> results;
  for (Value* result : builder_.EmitNode(Op::kLoop, operands, loop, types).result_values())
    results.push_back(builder_.Wrap(result));
  return results;
}

bool HasFixedSizes(const Node& node) {
  const auto is_static = [](const auto& value) { return value->type.is_static(); };
  return std::ranges::all_of(node.operands, is_static) &&
         std::ranges::all_of(node.results, is_static) && !HasSymbols(node.attributes) &&
         (node.op != Op::kLoop || std::ranges::all_of(node.loop().body->nodes(), HasFixedSizes));
}

void ExpectLoopToEnd(int64_t done) {
  if (done >= attr::Loop::kMostTrips)
    throw Unsupported("it takes more than ", attr::Loop::kMostTrips, " iterations");
}

}  // namespace opf
