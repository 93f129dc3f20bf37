#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_set.h"
#include "codegen/quantized/quantized.h"
#include "passes/fusion/region.h"

namespace opf {

void CopyDequantizers(Graph& graph) {
  absl::flat_hash_set<const Node*> dequantizes;
  std::vector<Node*> in_order;
  for (Node& node : graph.nodes()) {
    const bool scales = (node.op == Op::kSub || node.op == Op::kMul) && IsLiteral(node.operands[1]);
    if ((node.op != Op::kCast && !scales) || IsByte(node.result()->dtype())) continue;
    const Value* source = node.operands[0];
    const bool starts = node.op == Op::kCast && IsByte(source->dtype());
    if (starts || dequantizes.contains(source->producer)) {
      dequantizes.insert(&node);
      in_order.push_back(&node);
    }
  }
  for (Node* node : in_order | std::views::reverse) {
    for (Node* user : std::vector(node->result()->users)) {
      if (node->result()->users.size() == 1 || !IsElementwise(user->op)) continue;
      const auto operand = std::ranges::find(user->operands, node->result());
      Graph::SetOperand(*user, operand - user->operands.begin(),
                        graph.InsertCopy(*user, *node, node->operands).result());
    }
  }
}

}  // namespace opf
