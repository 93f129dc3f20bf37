#include "passes/layout/placed_concats.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/graph/builder.h"
#include "ir/graph/subgraph.h"
#include "ir/graph/walk.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"

namespace opf {
namespace {

using Nodes = absl::flat_hash_set<const Node*>;

bool IsOutput(const Value* value) {
  return std::ranges::any_of(value->users, [](const Node* user) {
    return user->op == Op::kReturn || (user->op == Op::kReshape && IsOutput(user->result()));
  });
}

const Node* OutermostConcat(const Node& fusion) {
  if (fusion.op != Op::kFusion || fusion.results.size() != 1) return nullptr;
  const Node& concat = *BeforeReshapes(fusion.body()->outputs()[0])->producer;
  const auto is_whole_vectors = [](const Value* part) {
    return part->type.bytes() > 0 && part->type.bytes() % kTileAlignment == 0;
  };
  const bool fits = concat.op == Op::kConcat &&
                    Product(std::span(concat.result()->shape()).first(concat.concat().axis)) == 1 &&
                    std::ranges::all_of(concat.operands, is_whole_vectors);
  return fits ? &concat : nullptr;
}

// The operand of `fusion` that a value of its body is, if any.
Value* OperandFor(const Node& fusion, const Value* inner) {
  const std::vector<Value*>& inputs = fusion.body()->inputs();
  const auto found = std::ranges::find(inputs, inner);
  return found == inputs.end() ? nullptr : fusion.operands[found - inputs.begin()];
}

// Whether the part is in its place with no kernel of its own.
bool ComesForFree(const Node& fusion, const Node& concat, Value* part, const Nodes& varying) {
  Value* operand = OperandFor(fusion, BeforeReshapes(part));
  if (operand == nullptr) return false;
  const Node& source = *BeforeReshapes(operand)->producer;
  if (source.op == Op::kInput) return part == concat.operands[0] && IsOutput(fusion.result());
  return (source.op == Op::kFusion || source.op == Op::kConcat) && varying.contains(&source) &&
         !IsOutput(BeforeReshapes(operand));
}

Expr PartOutside(Builder& builder, const Node& fusion, Value* part) {
  if (Value* operand = OperandFor(fusion, BeforeReshapes(part)))
    return Reshape(builder.Wrap(operand), part->shape());
  Subgraph own =
      Extract({part}, [](const Value* value) { return value->producer->op == Op::kInput; });
  std::vector<Value*> operands;
  operands.reserve(own.inputs.size());
  for (const Value* input : own.inputs) operands.push_back(OperandFor(fusion, input));
  const attr::Fusion attributes{.emitter = fusion.fusion().emitter,
                                .body = std::make_shared<Graph>(std::move(own.graph))};
  return builder.Wrap(
      builder.EmitNode(Op::kFusion, std::move(operands), attributes, {part->type}).result());
}

void PlaceConcats(Graph& graph, PassContext& context) {
  Nodes varying = FindVaryingNodes(graph);
  for (Node& fusion : graph.nodes()) {
    const Node* concat = OutermostConcat(fusion);
    if (concat == nullptr || !context.options.fuse || fusion.fusion().emitter != EmitterKind::kLoop)
      continue;
    const auto is_free = [&](Value* part) { return ComesForFree(fusion, *concat, part, varying); };
    if (std::ranges::count_if(concat->operands, is_free) + 1 < std::ssize(concat->operands) ||
        std::ranges::any_of(concat->operands, IsLiteral) ||
        !context.Decide(step::kStoreIntoPlace, concat->origins)) {
      continue;
    }
    Builder builder(graph, fusion, fusion.origins);
    std::vector<Value*> parts;
    parts.reserve(concat->operands.size());
    for (Value* part : concat->operands) parts.push_back(PartOutside(builder, fusion, part));
    const Node& placed =
        builder.EmitNode(Op::kConcat, std::move(parts), concat->attributes, concat->result_types());
    if (varying.contains(&fusion)) varying.insert(&placed);
    Graph::ReplaceUses(fusion.result(),
                       Reshape(builder.Wrap(placed.result()), fusion.result()->shape()));
  }
  graph.EraseDeadNodes();
}

}  // namespace

Pass PlaceConcatsPass() { return {"place-concats", PlaceConcats}; }

}  // namespace opf
