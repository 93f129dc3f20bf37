#include "passes/layout/placed_slices.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/graph/builder.h"
#include "ir/graph/subgraph.h"
#include "ir/graph/walk.h"
#include "ir/plan/plan.h"
#include "passes/layout/placed_concats.h"

namespace opf {
namespace {

// Fewer readers than this are not worth other kernels than the fuser weighed.
constexpr size_t kLeastSteps = 8;

// Whether every user of `input` takes the same run of it.
bool IsReadInOnePlace(const Value* input) {
  const auto is_like_first = [&](const Node* user) {
    return user->op == Op::kSlice && PlaceOfSlice(*user) &&
           PlaceOfSlice(*user) == PlaceOfSlice(*input->users[0]) &&
           user->result()->type == input->users[0]->result()->type;
  };
  return !input->users.empty() && std::ranges::all_of(input->users, is_like_first);
}

void HoistSlices(Graph& graph, Node& fusion, const std::vector<size_t>& sliced) {
  Graph body = fusion.body()->Copy();
  Builder builder(graph, fusion, fusion.origins);
  absl::flat_hash_map<const Value*, Value*> outer;
  for (size_t i = 0; i < fusion.operands.size(); ++i) outer[body.inputs()[i]] = fusion.operands[i];
  for (const size_t i : sliced) {
    const std::vector<Node*> slices = body.inputs()[i]->users;
    Value* first = slices[0]->result();
    for (const Node* twin : std::span(slices).subspan(1)) Graph::ReplaceUses(twin->result(), first);
    outer[first] = graph.InsertCopy(fusion, *slices[0], {fusion.operands[i]}).result();
  }
  Subgraph rest =
      Extract(body.outputs(), [&](const Value* value) { return outer.contains(value); });
  std::vector<Value*> operands;
  operands.reserve(rest.inputs.size());
  for (const Value* input : rest.inputs) operands.push_back(outer.at(input));
  attr::Fusion attributes = fusion.fusion();
  attributes.body = std::make_shared<Graph>(std::move(rest.graph));
  const Node& hoisted =
      builder.EmitNode(Op::kFusion, std::move(operands), attributes, fusion.result_types());
  for (size_t i = 0; i < fusion.results.size(); ++i)
    Graph::ReplaceUses(fusion.results[i].get(), hoisted.results[i].get());
}

void PlaceSlices(Graph& graph, PassContext& context) {
  if (!context.options.fuse) return;
  // A weight has no parts.
  const absl::flat_hash_set<const Node*> varying = FindVaryingNodes(graph);
  std::vector<std::pair<Node*, std::vector<size_t>>> readers;
  for (Node& fusion : graph.nodes()) {
    std::vector<size_t> sliced;
    for (size_t i = 0; fusion.op == Op::kFusion && i < fusion.operands.size(); ++i) {
      const Value* whole = fusion.operands[i];
      if (whole->users.size() >= kLeastSteps && varying.contains(whole->producer) &&
          IsReadInOnePlace(fusion.body()->inputs()[i]) && !SpacingOfPart(whole))
        sliced.push_back(i);
    }
    if (!sliced.empty()) readers.emplace_back(&fusion, std::move(sliced));
  }
  for (const auto& [fusion, sliced] : readers) {
    if (context.Decide(step::kReadInPlace, fusion->origins)) HoistSlices(graph, *fusion, sliced);
  }
  graph.EraseDeadNodes();
}

}  // namespace

std::optional<int64_t> PlaceOfSlice(const Node& slice) {
  const Type& whole = slice.operands[0]->type;
  const Type& part = slice.result()->type;
  const attr::Slice& attributes = slice.slice();
  if (part.rank() == 0 || part.elements() == 0 ||
      !std::equal(part.shape.begin() + 1, part.shape.end(), whole.shape.begin() + 1) ||
      std::ranges::count(attributes.steps, 1) != part.rank())
    return std::nullopt;
  const int64_t offset =
      whole.bytes() / whole.shape[0].constant() * attributes.starts[0].constant();
  return offset % kTileAlignment == 0 ? std::optional(offset) : std::nullopt;
}

Pass PlaceSlicesPass() { return {"place-slices", PlaceSlices}; }

}  // namespace opf
