#include "passes/gated_products.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/builder.h"
#include "passes/library_product.h"
#include "passes/tile_product.h"

namespace opf {
namespace {

// Its weights are one constant matrix, and any addend a constant row.
bool IsLinearLayer(const Node& node, const PassOptions& options) {
  return WantsTiles(node, options) && node.operands[1]->type.rank() == 2 &&
         std::ranges::all_of(std::span(node.operands).subspan(1), &Value::constant) &&
         (node.operands.size() == 2 || IsBias(node.operands[2]->shape(), node.result()->shape()));
}

bool AreAlike(const Node& a, const Node& b) {
  const auto form = [](const Node& node) {
    return std::tuple(node.operands[0], node.operands[1]->type, node.operands.size(),
                      node.attributes.alpha, node.attributes.transpose_a,
                      node.attributes.transpose_b);
  };
  return form(a) == form(b);
}

// The first few elementwise nodes that follow `product` at its own shape.
std::vector<const Node*> Followers(const Node& product) {
  constexpr size_t kMaxFollowers = 32;
  std::vector<const Node*> found = {&product};
  for (size_t i = 0; i < found.size() && found.size() < kMaxFollowers; ++i) {
    for (const Node* user : found[i]->result()->users) {
      if (IsElementwise(user->op) && user->result()->shape() == product.result()->shape() &&
          std::ranges::count(found, user) == 0) {
        found.push_back(user);
      }
    }
  }
  return found;
}

bool Meet(const Node& a, const Node& b) {
  const std::vector<const Node*> after_a = Followers(a);
  return std::ranges::find_first_of(after_a, Followers(b)) != after_a.end();
}

Expr Alternate(Expr a, Expr b, int64_t axis) {
  Shape pairs = a.shape();
  pairs.insert(pairs.begin() + axis + 1, 1);
  Shape doubled = a.shape();
  doubled[axis] = doubled[axis] * 2;
  return Reshape(Concat({Reshape(a, pairs), Reshape(b, pairs)}, axis + 1), doubled);
}

// `first` comes before `second`.
void Pair(Graph& graph, Node& first, Node& second, PassContext& context) {
  Origins origins = first.origins;
  Merge(origins, second.origins);
  Builder builder(graph, first, origins);
  const Dim n = first.result()->shape().back();
  const auto constant = [&](const Node& node, size_t operand) {
    const Expr copy = builder.Constant(*node.operands[operand]->constant());
    return operand == 1 ? copy : Expand(Reshape(copy, {copy->type.elements()}), {n});
  };
  std::vector<Value*> operands = {
      first.operands[0],
      Alternate(constant(first, 1), constant(second, 1), first.attributes.transpose_b ? 0 : 1)};
  if (first.operands.size() == 3)
    operands.push_back(Alternate(constant(first, 2), constant(second, 2), 0));
  const Expr both = builder.Emit(Op::kMatMul, std::move(operands), first.attributes);
  Graph::ReplaceUses(first.result(), Slice(both, -1, 0, n, 2));
  Graph::ReplaceUses(second.result(), Slice(both, -1, 1, n, 2));
  context.remarks.push_back({Remark::Kind::kRewritten, "pair-gated-products", origins, {}});
}

}  // namespace

void PairGatedProducts(Graph& graph, PassContext& context) {
  absl::flat_hash_map<const Value*, Node*> last_layer_of;
  for (Node& node : graph.nodes()) {
    if (!IsLinearLayer(node, context.options)) continue;
    Node* earlier = std::exchange(last_layer_of[node.operands[0]], &node);
    if (earlier == nullptr || !AreAlike(*earlier, node) || !Meet(*earlier, node)) continue;
    last_layer_of.erase(node.operands[0]);
    Pair(graph, *earlier, node, context);
  }
  graph.EraseDeadNodes();
}

}  // namespace opf
