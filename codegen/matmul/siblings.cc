#include "codegen/matmul/siblings.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "codegen/matmul/choice.h"
#include "codegen/matmul/like_epilogues.h"
#include "ir/graph/builder.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"
#include "passes/fusion/region.h"

namespace opf {
namespace {

// Its weights are one matrix that constants give, and any addend a constant row. On a constant
// input it runs only once, and its epilogue would pass for such a row.
bool IsLinearLayer(const Node& node, const PassOptions& options) {
  return TakesGeneratedEpilogue(node, options) && node.operands[1]->type.rank() == 2 &&
         IsWeight(node.operands[1]) && !IsWeight(node.operands[0]) &&
         (node.operands.size() == 2 || (node.operands[2]->constant() != nullptr &&
                                        IsBias(node.operands[2]->shape(), node.result()->shape())));
}

bool AreAlike(const Node& a, const Node& b) {
  const auto form = [](const Node& node) {
    return std::tuple(node.result()->dtype(), node.matmul().transpose_a, node.matmul().transpose_b);
  };
  return form(a) == form(b);
}

// The first few elementwise nodes that follow `matmul` at its own shape.
std::vector<Node*> Followers(const Node& matmul) {
  constexpr int kMostSteps = 16;
  return WalkUsers(matmul.result(), kMostSteps,
                   [&](const Node& user) {
                     return FollowIf(IsElementwise(user.op) &&
                                     user.result()->shape() == matmul.result()->shape());
                   })
      .followed;
}

bool Meet(const Node& a, const Node& b) {
  const std::vector<Node*> after_a = Followers(a);
  return a.result()->type == b.result()->type &&
         std::ranges::find_first_of(after_a, Followers(b)) != after_a.end();
}

// In runs of 8, so that a thread has two neighbouring columns of both.
int64_t RunOf(const Dim& columns) { return columns.constant() % 8 == 0 ? 8 : 1; }

Expr Alternate(const std::vector<Expr>& pair, int64_t axis) {
  Shape runs = pair[0].shape();
  Shape doubled = runs;
  const int64_t run = RunOf(runs[axis]);
  runs[axis] = runs[axis].constant() / run;
  runs.insert(runs.begin() + axis + 1, {1, run});
  doubled[axis] = doubled[axis] * 2;
  return Reshape(Concat({Reshape(pair[0], runs), Reshape(pair[1], runs)}, axis + 1), doubled);
}

Expr BiasOf(Builder& builder, const Node& layer) {
  const Expr bias = layer.operands.size() == 3 ? builder.Constant(*layer.operands[2]->constant())
                                               : builder.Scalar(layer.result()->dtype(), 0);
  return Expand(Reshape(bias, {bias->type.elements()}), {layer.result()->shape().back()});
}

// One matmul whose weights and bias are those of `layers`, joined along their columns by `join`.
Expr Joined(Builder& builder, const std::vector<Node*>& layers,
            const std::function<Expr(const std::vector<Expr>&, int64_t axis)>& join) {
  const Node& first = *layers[0];
  std::vector<Expr> weights;
  std::vector<Expr> biases;
  std::vector<Expr> alphas;
  bool has_bias = false;
  bool has_one_alpha = true;
  for (const Node* layer : layers) {
    weights.push_back(builder.Wrap(layer->operands[1]));
    biases.push_back(BiasOf(builder, *layer));
    alphas.push_back(
        Expand(builder.Scalar(DType::kF32, layer->matmul().alpha), biases.back().shape()));
    has_bias |= layer->operands.size() == 3;
    has_one_alpha &= layer->matmul().alpha == first.matmul().alpha;
  }
  std::vector<Value*> operands = {first.operands[0],
                                  join(weights, first.matmul().transpose_b ? 0 : 1)};
  attr::MatMul attributes = first.matmul();
  const DType dtype = first.result()->dtype();
  if (has_one_alpha) {
    if (has_bias) operands.push_back(join(biases, 0));
    return builder.Emit(Op::kMatMul, std::move(operands), attributes, {dtype});
  }
  attributes.alpha = 1;
  const Expr sums = builder.Emit(Op::kMatMul, std::move(operands), attributes, {DType::kF32});
  return Convert(sums * join(alphas, 0) + Convert(join(biases, 0), DType::kF32), dtype);
}

Origins OriginsOf(const std::vector<Node*>& layers) {
  Origins origins;
  for (const Node* layer : layers) Merge(origins, layer->origins);
  return origins;
}

void Pair(Graph& graph, const std::vector<Node*>& layers, PassContext& context) {
  if (!context.Decide(step::kPairGatedMatMuls, OriginsOf(layers))) return;
  Builder builder(graph, *layers[0], OriginsOf(layers));
  const Expr both = Joined(builder, layers, Alternate);
  const Type& type = layers[0]->result()->type;
  const int64_t run = RunOf(type.shape.back());
  const Expr runs = Reshape(both, {type.elements() / run, 2, run});
  for (const int side : {0, 1})
    Graph::ReplaceUses(layers[side]->result(), Reshape(Slice(runs, 1, side, 1), type.shape));
}

void PutSideBySide(Graph& graph, const std::vector<Node*>& layers, PassContext& context) {
  if (!context.Decide(step::kJoinMatMuls, OriginsOf(layers))) return;
  Builder builder(graph, *layers[0], OriginsOf(layers));
  const Expr all = Joined(builder, layers, Concat);
  Dim first = 0;
  for (const Node* layer : layers) {
    const Dim& width = layer->result()->shape().back();
    Graph::ReplaceUses(layer->result(), Slice(all, -1, std::exchange(first, first + width), width));
  }
}

// It has no epilogue to lose, and the next one's columns would start on a whole vector.
bool IsOnlyRearranged(const Value* result) {
  const auto rearranges = [](const Node* user) {
    const bool is_free = user->op == Op::kConvert ||
                         (user->op == Op::kMul && std::ranges::any_of(user->operands, IsLiteral));
    const bool passes_on = is_free && user->result()->users.size() == 1;
    return IsView((passes_on ? user->result()->users[0] : user)->op);
  };
  return result->shape().back().constant() % 8 == 0 &&
         std::ranges::all_of(result->users, rearranges);
}

// Convolutions stay apart, since their readers need whole images.
void JoinQuantized(Graph& graph, const std::vector<Node*>& layers, PassContext& context) {
  const auto is_like_first = [&](const Node* layer) {
    return layer->result()->type == layers[0]->result()->type;
  };
  if (layers.size() < 2 || layers[0]->result()->type.rank() > 3 ||
      !std::ranges::all_of(layers, is_like_first))
    return;
  const LikeEpilogues epilogues(layers);
  if (!std::ranges::all_of(epilogues.results(), IsOnlyRearranged) ||
      !context.Decide(step::kJoinMatMuls, epilogues.origins()))
    return;
  Builder builder(graph, *layers[0], epilogues.origins());
  const Expr all = epilogues.Apply(Joined(builder, layers, Concat));
  const Dim width = layers[0]->result()->shape().back();
  for (int i = 0; i < std::ssize(layers); ++i)
    Graph::ReplaceUses(epilogues.ends()[i], Slice(all, -1, width * i, width));
}

}  // namespace

void JoinSiblings(Graph& graph, PassContext& context) {
  std::vector<std::vector<Node*>> families;
  absl::flat_hash_map<const Value*, size_t> family_of;
  for (Node& node : graph.nodes()) {
    // Its siblings can still join each other.
    const Switches& switches = context.options.switches;
    if (!IsLinearLayer(node, context.options) || switches.isolated.IncludesAny(node.origins) ||
        switches.in_fp32.IncludesAny(node.origins)) {
      continue;
    }
    const auto found = family_of.find(node.operands[0]);
    if (found == family_of.end() || !AreAlike(*families[found->second][0], node)) {
      family_of[node.operands[0]] = families.size();
      families.emplace_back();
    }
    families[family_of.at(node.operands[0])].push_back(&node);
  }
  for (const std::vector<Node*>& family : families) {
    if (HasByteOperands(*family[0])) {
      JoinQuantized(graph, family, context);
      continue;
    }
    std::vector<Node*> rearranged;
    for (size_t i = 0; i < family.size(); ++i) {
      if (i + 1 < family.size() && Meet(*family[i], *family[i + 1])) {
        Pair(graph, {family[i], family[i + 1]}, context);
        ++i;
      } else if (IsOnlyRearranged(family[i]->result())) {
        rearranged.push_back(family[i]);
      }
    }
    if (rearranged.size() > 1) PutSideBySide(graph, rearranged, context);
  }
  graph.Sort();
  graph.EraseDeadNodes();
}

}  // namespace opf
