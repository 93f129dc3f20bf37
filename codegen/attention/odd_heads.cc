#include "codegen/attention/odd_heads.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "codegen/matmul/choice.h"
#include "ir/graph/builder.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"
#include "ir/plan/plan.h"
#include "passes/fusion/region.h"
#include "passes/rewrite/attention_match.h"

namespace opf {
namespace {

constexpr int kMostViews = 16;

bool PassesOn(const Node& node) {
  return node.op == Op::kReshape || node.op == Op::kTranspose || node.op == Op::kExpand ||
         node.op == Op::kSlice || node.op == Op::kConvert ||
         (node.op == Op::kMul && IsLiteral(node.operands[1]));
}

// Builds the padded form of values, each of which has whole heads along one of its axes.
class HeadPadder {
 public:
  HeadPadder(Graph& graph, int64_t head, int64_t padded, const PassOptions& options)
      : graph_(graph), head_(head), padded_(padded), options_(options) {}

  Value* Padded(Value* value, int64_t axis) {
    if (const auto found = known_.find(value); found != known_.end())
      return found->second.second == axis ? found->second.first : nullptr;
    Node& node = *value->producer;
    if (value->shape()[axis].constant() % head_ != 0 || known_.size() > size_t{4} * kMostViews)
      return nullptr;
    Value* padded = node.op == Op::kMatMul ? PaddedLayer(node, axis)
                    : PassesOn(node)       ? PaddedStep(node, axis)
                                           : nullptr;
    Know(value, padded, axis);
    return padded;
  }

  void Know(Value* value, Value* padded, int64_t axis) { known_[value] = {padded, axis}; }

  // Else a layer would run twice.
  bool IsAllReadBy(const std::vector<const Node*>& readers) const {
    return std::ranges::all_of(known_, [&](const auto& entry) {
      return std::ranges::all_of(entry.first->users, [&](const Node* user) {
        return std::ranges::count(readers, user) > 0 ||
               (!user->results.empty() && known_.contains(user->result()));
      });
    });
  }

  Expr WithZeros(Expr x, int64_t axis) const {
    Shape heads = x.shape();
    heads[axis] = heads[axis].constant() / head_;
    heads.insert(heads.begin() + axis + 1, head_);
    Shape after(heads.size(), 0);
    after[axis + 1] = padded_ - head_;
    return Reshape(Pad(Reshape(x, heads), Shape(heads.size(), 0), after, x.Literal(0)),
                   Wider(x.shape(), axis));
  }

  bool IsLayer(const Node& node) const {
    return node.op == Op::kMatMul && node.operands[1]->type.rank() == 2 && !HasByteOperands(node) &&
           IsWeight(node.operands[1]) && WantsGemm(node, options_);
  }

 private:
  Shape Wider(Shape shape, int64_t axis) const {
    shape[axis] = shape[axis].constant() / head_ * padded_;
    return shape;
  }

  Value* PaddedLayer(Node& layer, int64_t axis) {
    const Shape& shape = layer.result()->shape();
    const bool has_bias = layer.operands.size() == 3;
    if (!IsLayer(layer) || axis != std::ssize(shape) - 1 ||
        (has_bias && (!IsWeight(layer.operands[2]) || layer.operands[2]->type.rank() == 0 ||
                      layer.operands[2]->shape().back() != shape.back())))
      return nullptr;
    Builder builder(graph_, layer, layer.origins);
    std::vector<Value*> operands = layer.operands;
    operands[1] = WithZeros(builder.Wrap(operands[1]), layer.matmul().transpose_b ? 0 : 1);
    if (has_bias) operands[2] = WithZeros(builder.Wrap(operands[2]), operands[2]->type.rank() - 1);
    const Expr sums = builder.Emit(Op::kMatMul, operands, layer.attributes, layer.result()->type);
    // An infinite input would make NaN of the zeros.
    Ints is_real = Range(0, sums.dim(-1).constant());
    for (int64_t& column : is_real) column = column % padded_ < head_ ? 1 : 0;
    return Where(builder.Constant(Tensor::Of(DType::kBool, {std::ssize(is_real)}, is_real)), sums,
                 sums.Literal(0));
  }

  // The axis of the operand that has the heads, or -1.
  static int64_t AxisBefore(const Node& node, int64_t axis) {
    const Ints before = node.operands[0]->type.sizes();
    const Ints after = node.result()->type.sizes();
    if (node.op == Op::kTranspose) return node.transpose().order[axis];
    if (node.op != Op::kReshape) {
      const int64_t own = axis + std::ssize(before) - std::ssize(after);
      return own >= 0 && before[own] > 1 ? own : -1;
    }
    const int64_t inner = Product(std::span(after).subspan(axis + 1));
    for (int64_t own = std::ssize(before) - 1; own >= 0; --own) {
      if (before[own] > 1 && Product(std::span(before).subspan(own + 1)) == inner) return own;
    }
    return -1;
  }

  Value* PaddedStep(Node& node, int64_t axis) {
    Attributes attributes = node.attributes;
    if (auto* slice = std::get_if<attr::Slice>(&attributes)) {
      if (slice->steps[axis] != 1 || slice->starts[axis].constant() % head_ != 0) return nullptr;
      slice->starts = Wider(slice->starts, axis);
    }
    const int64_t before = AxisBefore(node, axis);
    std::vector<Value*> operands = node.operands;
    operands[0] = before < 0 ? nullptr : Padded(operands[0], before);
    if (operands[0] == nullptr) return nullptr;
    Builder builder(graph_, node, node.origins);
    return builder.Emit(node.op, operands, attributes,
                        {node.result()->dtype(), Wider(node.result()->shape(), axis)});
  }

  Graph& graph_;
  int64_t head_, padded_;
  const PassOptions& options_;
  absl::flat_hash_map<const Value*, std::pair<Value*, int64_t>> known_;
};

int64_t AxisFromEnd(const Value* value, bool is_last) {
  return value->type.rank() - (is_last ? 1 : 2);
}

// Gives it zero weights for the padding, so that the padded result needs no copy either.
void PadLayerBehind(Graph& graph, Node& weighing, Value* result, HeadPadder padder) {
  Node* layer = WalkUsers(weighing.result(), kMostViews, [&](const Node& node) {
                  return padder.IsLayer(node) ? Visit::kFound : FollowIf(PassesOn(node));
                }).found;
  if (layer == nullptr || layer->matmul().transpose_a) return;
  padder.Know(weighing.result(), result, AxisFromEnd(result, true));
  Value* input = padder.Padded(layer->operands[0], AxisFromEnd(layer->operands[0], true));
  if (input == nullptr || !padder.IsAllReadBy({layer})) return;
  Builder builder(graph, *layer, layer->origins);
  Graph::SetOperand(
      *layer, 1,
      padder.WithZeros(builder.Wrap(layer->operands[1]), layer->matmul().transpose_b ? 1 : 0));
  Graph::SetOperand(*layer, 0, input);
}

void PadHeads(Graph& graph, Node& scores, Node& weighing, PassContext& context) {
  const int64_t head = MeasureMatMul(scores).k.constant();
  const int64_t padded = RoundUp(head, kTileAlignment / ByteWidth(scores.operands[0]->dtype()));
  if (head < 2 || head == padded || weighing.result()->shape().back() != head ||
      weighing.operands.size() > 2)
    return;
  const HeadPadder fresh(graph, head, padded, context.options);
  HeadPadder padder = fresh;
  const auto pad = [&](const Node& matmul, int side, bool is_last) {
    return padder.Padded(matmul.operands[side], AxisFromEnd(matmul.operands[side], is_last));
  };
  Value* queries = pad(scores, 0, !scores.matmul().transpose_a);
  Value* keys = pad(scores, 1, scores.matmul().transpose_b);
  Value* values = pad(weighing, 1, !weighing.matmul().transpose_b);
  Origins origins = scores.origins;
  Merge(origins, weighing.origins);
  if (queries == nullptr || keys == nullptr || values == nullptr ||
      !padder.IsAllReadBy({&scores, &weighing}) || !context.Decide(step::kPadHeads, origins))
    return;
  Graph::SetOperand(scores, 0, queries);
  Graph::SetOperand(scores, 1, keys);
  Builder builder(graph, weighing, weighing.origins);
  const Expr result = builder.Emit(Op::kMatMul, {weighing.operands[0], values}, weighing.attributes,
                                   weighing.result()->type);
  PadLayerBehind(graph, weighing, result, fresh);
  Graph::ReplaceUses(weighing.result(), Slice(result, -1, 0, head));
}

}  // namespace

void PadHeadsInWeights(Graph& graph, PassContext& context) {
  std::vector<std::pair<Node*, Node*>> matmuls;
  for (Node& node : graph.nodes()) {
    if (node.op != Op::kMatMul || node.result()->shape().back().constant() *
                                          ByteWidth(node.operands[0]->dtype()) % kTileAlignment ==
                                      0)
      continue;
    if (const std::optional<AttentionMatch> match = MatchAttention(node);
        match && match->obstacle.empty())
      matmuls.emplace_back(&*match->scores->position, &node);
  }
  for (const auto& [scores, weighing] : matmuls) PadHeads(graph, *scores, *weighing, context);
  if (!matmuls.empty()) graph.EraseDeadNodes();
}

}  // namespace opf
