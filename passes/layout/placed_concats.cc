#include "passes/layout/placed_concats.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/graph/builder.h"
#include "ir/graph/subgraph.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// A value with more gets no gaps, so that no search takes time with their square.
constexpr size_t kMostReadersOfPart = 16;

bool IsOutput(const Value* value) {
  return std::ranges::any_of(value->users, [](const Node* user) {
    return user->op == Op::kReturn || (user->op == Op::kReshape && IsOutput(user->result()));
  });
}

// Those that read it or a reshape of it, once for each time.
std::vector<const Node*> ReadersOf(const Value* value) {
  std::vector<const Node*> readers;
  for (const Node* user : value->users) {
    if (user->op != Op::kReshape) readers.push_back(user);
    if (user->op == Op::kReshape)
      std::ranges::copy(ReadersOf(user->result()), std::back_inserter(readers));
  }
  return readers;
}

// The runs of memory that each part has.
int64_t RowsOf(const Node& concat) {
  return Product(std::span(concat.result()->shape()).first(concat.concat().axis)).constant();
}

RowSpacing SpacingIn(const Node& concat, const Value* part) {
  return {part->type.elements() / RowsOf(concat),
          concat.result()->type.elements() / RowsOf(concat)};
}

const Node* PlacedWithGapsIn(const Value* part) {
  if (part->users.size() > 2 * kMostReadersOfPart) return nullptr;
  for (const Node* user : part->users) {
    if (user->op == Op::kConcat && RowsOf(*user) > 1) return user;
    if (user->op != Op::kReshape) continue;
    if (const Node* concat = PlacedWithGapsIn(user->result())) return concat;
  }
  return nullptr;
}

class ConcatPlacer {
 public:
  ConcatPlacer(Graph& graph, PassContext& context, Emitters emitters)
      : graph_(graph), context_(context), emitters_(emitters), varying_(FindVaryingNodes(graph)) {}

  void Run() {
    for (Node& fusion : graph_.nodes()) {
      if (fusion.op != Op::kFusion || fusion.fusion().emitter != EmitterKind::kLoop) continue;
      for (size_t result = 0; result < fusion.results.size(); ++result) {
        const Node& concat = *BeforeReshapes(fusion.body()->outputs()[result])->producer;
        if (concat.op != Op::kConcat || !HasPlaceableParts(concat) ||
            !PaysToPlace(fusion, concat) || !context_.Decide(step::kStoreIntoPlace, concat.origins))
          continue;
        Place(fusion, concat);
        break;
      }
    }
    graph_.EraseDeadNodes();
  }

 private:
  // The operand of `fusion` that a value of its body is, if any.
  static Value* OperandFor(const Node& fusion, const Value* inner) {
    const std::vector<Value*>& inputs = fusion.body()->inputs();
    const auto found = std::ranges::find(inputs, inner);
    return found == inputs.end() ? nullptr : fusion.operands[found - inputs.begin()];
  }

  std::optional<double> TimeUs(const Region& region) const {
    const OrRefusal<Estimate> estimate =
        AskEmitters(region, emitters_, OptionsFor(region, context_.options));
    return estimate ? std::optional(estimate->cost.time_us) : std::nullopt;
  }

  // What it costs to have the part in its place with no kernel of its own, if that can be.
  std::optional<double> InPlaceUs(const Node& fusion, const Node& concat, Value* part) const {
    const Value* operand = OperandFor(fusion, BeforeReshapes(part));
    if (operand == nullptr) return std::nullopt;
    const Value* stored = BeforeReshapes(operand);
    const Node& source = *stored->producer;
    if (SpacingOfPart(stored)) return std::nullopt;
    if (RowsOf(concat) == 1) {
      const bool is_free = source.op == Op::kInput
                               ? part == concat.operands[0] && IsOutput(fusion.result())
                               : (source.op == Op::kFusion || source.op == Op::kConcat) &&
                                     varying_.contains(&source) && !IsOutput(stored);
      return is_free ? std::optional(0.0) : std::nullopt;
    }
    const bool is_nested = source.op == Op::kConcat && RowsOf(source) == RowsOf(concat);
    std::vector<const Node*> affected = ReadersOf(stored);
    if ((source.op != Op::kFusion && !is_nested) || !varying_.contains(&source) ||
        affected.size() > kMostReadersOfPart || std::ranges::count(affected, &fusion) != 1 ||
        ReadersOf(BeforeReshapes(part)) != std::vector{&concat})
      return std::nullopt;
    std::erase(affected, &fusion);
    if (!is_nested) affected.push_back(&source);
    double total_us = 0;
    for (const Node* node : affected) {
      const std::optional<double> extra_us = GapsUs(*node, stored, SpacingIn(concat, part));
      if (!extra_us) return std::nullopt;
      total_us += *extra_us;
    }
    return total_us;
  }

  // What it costs a node that stores or reads `value` if that has gaps. None if it cannot have any.
  std::optional<double> GapsUs(const Node& node, const Value* value, RowSpacing spacing) const {
    if (node.op != Op::kFusion) return std::nullopt;
    Region region = RegionWithGaps(node);
    const std::optional<double> dense_us = TimeUs(region);
    for (size_t i = 0; i < node.results.size(); ++i) {
      if (node.results[i].get() == value) region.spacings[i] = spacing;
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (BeforeReshapes(node.operands[i]) == value) region.input_spacings[i] = spacing;
    }
    const std::optional<double> spaced_us = TimeUs(region);
    return dense_us && spaced_us ? std::optional(*spaced_us - *dense_us) : std::nullopt;
  }

  bool PaysToPlace(const Node& fusion, const Node& concat) const {
    const bool is_all = fusion.results.size() == 1;
    if (!is_all && RowsOf(concat) == 1) return false;
    const DeviceDescription& device = context_.options.device;
    // The kernels that it leaves, and what it saves.
    int kernels = is_all ? 0 : 1;
    double saved_us = 0;
    for (Value* part : concat.operands) {
      const std::optional<double> extra_us = InPlaceUs(fusion, concat, part);
      if (extra_us) saved_us += device.MemoryUs((is_all ? 2 : 1) * part->type.bytes()) - *extra_us;
      if (!extra_us && ++kernels > 1) return false;
    }
    return RowsOf(concat) == 1 || saved_us + (1 - kernels) * device.rates().launch_us > 0;
  }

  // A fusion that computes these values of the body of `fusion`, from those that are `outside`.
  static Node& Split(Builder& builder, const Node& fusion, const std::vector<Value*>& inner,
                     const absl::flat_hash_map<const Value*, Value*>& outside) {
    Subgraph own = Extract(inner, [&](const Value* value) { return outside.contains(value); });
    std::vector<Value*> operands;
    operands.reserve(own.inputs.size());
    for (const Value* input : own.inputs) operands.push_back(outside.at(input));
    Node& end = own.graph.return_node();
    std::vector<Type> types;
    for (size_t i = 0; i < inner.size(); ++i) {
      types.push_back(inner[i]->type);
      // A plain copy has a node too, which says what it is for.
      if (!outside.contains(inner[i])) continue;
      const Node& copy = own.graph.Insert(end, Op::kReshape, {end.operands[i]}, {}, {types.back()},
                                          fusion.origins);
      Graph::SetOperand(end, i, copy.result());
    }
    return builder.EmitNode(
        Op::kFusion, std::move(operands),
        attr::Fusion{EmitterKind::kLoop, std::make_shared<Graph>(std::move(own.graph))}, types);
  }

  void Place(Node& fusion, const Node& concat) {
    const Graph& body = *fusion.body();
    absl::flat_hash_map<const Value*, Value*> outside;
    for (const Value* input : body.inputs()) outside[input] = OperandFor(fusion, input);
    std::vector<bool> is_stored;
    is_stored.reserve(concat.operands.size());
    for (Value* part : concat.operands) {
      const auto found = outside.find(BeforeReshapes(part));
      is_stored.push_back(RowsOf(concat) == 1
                              ? found != outside.end() && !SpacingOfPart(found->second)
                              : InPlaceUs(fusion, concat, part).has_value());
    }
    Builder builder(graph_, fusion, fusion.origins);
    std::vector<Value*> parts;
    parts.reserve(concat.operands.size());
    for (Value* part : concat.operands) {
      parts.push_back(is_stored[parts.size()]
                          ? Reshape(builder.Wrap(outside.at(BeforeReshapes(part))), part->shape())
                          : Split(builder, fusion, {part}, outside).result());
    }
    const Node& placed =
        builder.EmitNode(Op::kConcat, std::move(parts), concat.attributes, concat.result_types());
    const bool varies = varying_.contains(&fusion);
    if (varies) varying_.insert(&placed);
    outside[concat.result()] = placed.result();
    std::vector<Value*> rest;
    std::vector<Value*> replaced;
    for (size_t i = 0; i < fusion.results.size(); ++i) {
      Value* result = fusion.results[i].get();
      if (BeforeReshapes(body.outputs()[i]) == concat.result()) {
        Graph::ReplaceUses(result, Reshape(builder.Wrap(placed.result()), result->shape()));
      } else {
        rest.push_back(body.outputs()[i]);
        replaced.push_back(result);
      }
    }
    if (rest.empty()) return;
    const Node& others = Split(builder, fusion, rest, outside);
    if (varies) varying_.insert(&others);
    for (size_t i = 0; i < rest.size(); ++i)
      Graph::ReplaceUses(replaced[i], others.results[i].get());
  }

  Graph& graph_;
  PassContext& context_;
  Emitters emitters_;
  absl::flat_hash_set<const Node*> varying_;
};

}  // namespace

bool HasPlaceableParts(const Node& concat) {
  const int64_t rows = RowsOf(concat);
  return std::ranges::all_of(concat.operands, [&](const Value* part) {
    const int64_t bytes = part->type.bytes();
    return bytes > 0 && bytes % (rows * kTileAlignment) == 0 && !IsLiteral(part) &&
           (rows == 1 || bytes >= rows * kLeastPartRowBytes);
  });
}

Pass PlaceConcatsPass(Emitters emitters) {
  return {"place-concats", [emitters](Graph& graph, PassContext& context) {
            if (context.options.fuse) ConcatPlacer(graph, context, emitters).Run();
          }};
}

std::optional<RowSpacing> SpacingOfPart(const Value* value) {
  std::optional<RowSpacing> spacing;
  for (value = BeforeReshapes(value); const Node* concat = PlacedWithGapsIn(value);
       value = concat->result()) {
    const RowSpacing own = SpacingIn(*concat, value);
    spacing = {spacing.value_or(own).width, own.pitch};
  }
  return spacing;
}

Region RegionWithGaps(const Node& fusion) {
  Region region = Region::OfBody(*fusion.body());
  for (size_t i = 0; i < fusion.results.size(); ++i) {
    if (const auto spacing = SpacingOfPart(fusion.results[i].get())) region.spacings[i] = *spacing;
  }
  for (size_t i = 0; i < fusion.operands.size(); ++i) {
    if (const auto spacing = SpacingOfPart(fusion.operands[i])) region.input_spacings[i] = *spacing;
  }
  return region;
}

}  // namespace opf
