#include "passes/padding/finite_padding.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

bool IsFiniteConstant(const Value* value, FinitePadding& found) {
  const Value* stored = BeforeViews(value);
  const Tensor* tensor = stored->constant();
  if (tensor == nullptr) return false;
  std::array<double, kLaneBlock> block{};
  for (int64_t first = 0; first < tensor->elements() && !found.finite_constants.contains(value);
       first += kLaneBlock) {
    const auto part = std::span(block).first(std::min(kLaneBlock, tensor->elements() - first));
    tensor->Read<double>(first, part);
    if (!std::ranges::all_of(part, [](double number) { return std::isfinite(number); }))
      return false;
  }
  found.finite_constants.insert(value);
  return true;
}

// The operand of which `node` is a rearrangement, or that plus a finite constant.
const Value* Rearranged(const Node& node, FinitePadding& found) {
  if (IsView(node.op) || node.op == Op::kConvert) return node.operands[0];
  if (node.op == Op::kConcat && Product(node.operands[0]->shape()) == 0)
    return node.operands.back();
  for (size_t side = 0; node.op == Op::kAdd && side < 2; ++side) {
    if (IsFiniteConstant(node.operands[1 - side], found)) return node.operands[side];
  }
  return nullptr;
}

}  // namespace

FinitePadding PlanFinitePadding(const Graph& graph) {
  FinitePadding found;
  for (const Node& node : graph.nodes()) {
    if (node.op != Op::kMatMul || MeasureMatMul(node).k.is_constant()) continue;
    const Value* values = node.operands[1];
    while (const Value* operand = Rearranged(*values->producer, found)) values = operand;
    const Node& projection = *values->producer;
    const auto is_finite = [&](const Value* operand) { return IsFiniteConstant(operand, found); };
    if (projection.op == Op::kMatMul &&
        std::ranges::all_of(std::span(projection.operands).subspan(1), is_finite)) {
      found.zeroed.insert(BeforeReshapes(projection.operands[0]));
    }
  }
  return found;
}

}  // namespace opf
