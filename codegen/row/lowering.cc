#include "codegen/row/lowering.h"

#include <algorithm>

#include "codegen/library/cublaslt.h"
#include "codegen/row/schedule.h"
#include "codegen/scalar/access.h"
#include "ir/eval/evaluator.h"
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

// A length near `target` that divides `total` and suits vector loads, or else `target`.
int64_t ChunkLength(int64_t total, int64_t target) {
  for (int64_t length = target; length >= target / 4; length -= 8) {
    if (total % length == 0) return length;
  }
  return target;
}

// A row that does not fit on chip is reduced in chunks, and their results are reduced again.
Replacement SplitReduction(Rewriter& r) {
  const Op op = r.node().op;
  const Ints& axes = r.node().reduce().axes;
  const ReduceMaps maps = SplitAxes(r.operand(0)->type.sizes(), axes);
  const int64_t rows = maps.kept.extent();
  const int64_t columns = maps.reduced.extent();
  const bool strided = !maps.kept.axes.empty() && maps.kept.axes.back().stride == 1 &&
                       maps.kept.axes.back().extent >= kMinCoalescedRun;
  if (columns <= (strided ? kLongestStridedRow : r.options().device.architecture().longest_row))
    return {};

  Ints order = Range(0, r.operand(0).rank());
  std::ranges::stable_partition(order,
                                [&](int64_t axis) { return std::ranges::count(axes, axis) == 0; });
  const DType dtype = r.root().dtype();
  const Expr matrix =
      Reshape(Transpose(Convert(r.operand(0), Widened(dtype)), order), {rows, columns});
  const int64_t length = ChunkLength(columns, strided ? 256 : 8192);
  const int64_t chunks = CeilDiv(columns, length);
  const Expr identity = r.Constant(ReduceIdentity(op, matrix.dtype()));
  Expr split = Reshape(Pad(matrix, {0, 0}, {0, chunks * length - columns}, identity),
                       {rows, chunks, length});
  // Neighbouring rows of the first kernel must stay neighbours in memory.
  if (strided) split = Transpose(split, {1, 0, 2});
  const Expr total = Reduce(op, Reduce(op, split, {2}), {strided ? 0 : 1});
  return Reshape(Convert(total, dtype), r.root().shape());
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

}  // namespace

void UnshareCenteredValues(Graph& graph) {
  for (Node& reduction : graph.nodes()) {
    if (!IsFirstOfTwoReductions(reduction)) continue;
    Node* reader = &reduction;
    for (Node* node : ChainFromStatistic(reduction)) {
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
  return {{"product-as-reduction", {Op::kMatMul}, MatMulAsReduction},
          {"split-reduction",
           {Op::kReduceSum, Op::kReduceProd, Op::kReduceMax, Op::kReduceMin},
           SplitReduction}};
}

}  // namespace opf
