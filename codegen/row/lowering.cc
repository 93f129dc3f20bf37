#include "codegen/row/lowering.h"

#include <algorithm>

#include "codegen/library/cublaslt.h"
#include "codegen/row/chunks.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// Without tensor cores a matmul is a reduction, which may have to be split like any other.
Replacement MatMulAsReduction(Rewriter& r) {
  const Node& node = r.node();
  const MatMulShape shape = MeasureMatMul(node);
  if (SuitsCublasLt(node, r.options()) ||
      shape.k.constant() <= r.options().device.architecture().longest_row) {
    return {};
  }
  const auto factor = [&](int side, bool k_is_last) {
    Expr x = Convert(r.operand(side), Widened(r.operand(side).dtype()));
    if (!k_is_last) x = SwapLastAxes(x);
    Shape spaced = x.shape();
    spaced.insert(spaced.end() - (side == 0 ? 1 : 2), 1);
    return Reshape(x, spaced);
  };
  const Expr terms = factor(0, !node.matmul().transpose_a) * factor(1, node.matmul().transpose_b);
  Expr sum = Reshape(Reduce(Op::kReduceSum, terms, {-1}), r.root().shape());
  if (node.matmul().alpha != 1) sum = sum * node.matmul().alpha;
  sum = Convert(sum, r.root().dtype());
  return node.operands.size() == 3 ? sum + r.operand(2) : sum;
}

bool FollowsReduction(const Value* value) {
  constexpr int kMostSteps = 8;
  return WalkProducers(value, kMostSteps, [](const Node& node) {
           return IsReduce(node.op) ? Visit::kFound
                                    : FollowIf(IsElementwise(node.op) || IsView(node.op));
         }).found != nullptr;
}

bool IsFirstOfTwoReductions(const Node& node) {
  return IsReduce(node.op) && node.result()->users.size() == 1 &&
         node.result()->users[0]->op == node.op;
}

// From `reduction` back to a node that combines one large value with a statistic of it. Empty if
// there is none.
std::vector<Node*> ChainFromStatistic(const Node& reduction) {
  constexpr size_t kLongestChain = 10;
  std::vector<Node*> chain;
  for (Value* value = reduction.operands[0]; chain.size() < kLongestChain;) {
    Node& node = *chain.emplace_back(value->producer);
    if (!IsElementwise(node.op) && !IsView(node.op) && node.op != Op::kPad) break;
    value = std::ranges::max(node.operands, {}, [](const Value* x) { return x->type.elements(); });
    bool has_statistic = false;
    for (const Value* operand : node.operands) {
      if (operand == value) continue;
      if (operand->type.elements() == value->type.elements()) return {};
      has_statistic |= FollowsReduction(operand);
    }
    if (has_statistic) return chain;
  }
  return {};
}

// As a mean is, or a softmax's maximum.
bool IsSubtracted(const Value* statistic) {
  constexpr int kMostSteps = 8;
  return WalkUsers(statistic, kMostSteps, [&](const Node& node) {
           if (node.op == Op::kSub) return Visit::kFound;
           const bool finishes = IsReduce(node.op) || IsView(node.op) || node.op == Op::kConvert ||
                                 node.op == Op::kDiv || node.op == Op::kMul;
           return FollowIf(finishes &&
                           node.result()->type.elements() <= statistic->type.elements());
         }).found != nullptr;
}

}  // namespace

void UnshareCenteredValues(Graph& graph) {
  for (Node& reduction : graph.nodes()) {
    if (!IsFirstOfTwoReductions(reduction)) continue;
    const std::vector<Node*> chain = ChainFromStatistic(reduction);
    // A copy would not be rounded where the original is stored. See stored_statistics.h.
    const auto is_half = [](const Node* node) { return IsHalf(node->result()->dtype()); };
    if (std::ranges::any_of(chain, is_half) && IsSubtracted(reduction.result())) continue;
    Node* reader = &reduction;
    for (Node* node : chain) {
      Node& copy = graph.InsertCopy(*reader, *node, node->operands);
      for (size_t i = 0; i < reader->operands.size(); ++i) {
        if (reader->operands[i] == node->result()) Graph::SetOperand(*reader, i, copy.result());
      }
      reader = &copy;
    }
  }
  graph.EraseDeadNodes();
}

std::vector<Rule> LongRowRules() {
  return {{"product-as-reduction", {Op::kMatMul}, MatMulAsReduction}, SplitReductionRule()};
}

}  // namespace opf
