// Before opset 23 a runtime fuses attention by its spelling. It knows an encoder by the two
// Unsqueezes of its padding mask. Then it looks for MatMuls on [batch, sequence, width], and for
// positions whose count is Unsqueeze(Gather(Shape)).
#pragma once

#include <algorithm>

#include "ir/graph/graph.h"

namespace opf {

inline constexpr int kAttentionOpset = 23;

// Whether `node` stands for those two Unsqueezes, which a file then keeps.
inline bool UnsqueezesPaddingMask(const Node& node, int opset) {
  if (node.op != Op::kReshape || opset >= kAttentionOpset) return false;
  const Value* mask = node.operands[0];
  const auto unsqueezes = [](const auto& origin) { return origin->op_type == "Unsqueeze"; };
  return mask->producer->op == Op::kInput && IsInteger(mask->dtype()) && mask->type.rank() == 2 &&
         node.result()->shape() == Shape{mask->shape()[0], 1, 1, mask->shape()[1]} &&
         std::ranges::count_if(node.origins, unsqueezes) == 2;
}

}  // namespace opf
