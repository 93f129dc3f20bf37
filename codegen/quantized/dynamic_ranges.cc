// A dynamic quantizer needs the least and the largest element of a whole tensor. A GEMM finds those
// as it stores the tensor. Otherwise each row's come from the kernel that computes the row, if that
// can reduce, and every block of the quantizer finishes those by itself, which takes less time than
// one more kernel.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "codegen/quantized/quantized.h"
#include "frontend/lowerings/quantization.h"
#include "ir/graph/walk.h"
#include "passes/rewrite/pattern.h"

namespace opf {
namespace {

constexpr int64_t kShortestRangeRow = 64, kLongestRangeRow = 16384;
// More take a block too long to read.
constexpr int64_t kMostRangeRows = 2048;

int64_t RowsOfRange(const Value* x) { return x->type.elements() / x->type.sizes().back(); }

bool IsWholeRange(const Node& node) {
  if ((node.op != Op::kReduceMin && node.op != Op::kReduceMax) ||
      node.result()->type.elements() != 1 || node.operands[0]->type.rank() < 2)
    return false;
  const int64_t columns = node.operands[0]->type.sizes().back();
  return columns >= kShortestRangeRow && columns <= kLongestRangeRow &&
         RowsOfRange(node.operands[0]) > 1 && RowsOfRange(node.operands[0]) <= kMostRangeRows;
}

// Element by element. A norm in between would find the range of each row for nothing.
bool IsEpilogueOfLayer(const Value* x) {
  constexpr int kMostSteps = 16;
  const Node* source =
      WalkProducers(x, kMostSteps, [&](const Node& node) {
        if (IsReduce(node.op) && node.result()->type.elements() > 1) return Visit::kFound;
        if (node.op == Op::kMatMul) return Visit::kFound;
        return FollowIf(IsElementwise(node.op) && node.result()->type.elements() > 1);
      }).found;
  return source != nullptr && source->op == Op::kMatMul && IsWeight(source->operands[1]) &&
         source->result()->shape() == x->shape();
}

void FindRangeInEpilogue(Graph& graph, Node& least, PassContext& context) {
  // A row kernel reduces less in the time of the GEMM's finisher.
  constexpr int64_t kLeastElements = 1 << 17;
  Value* x = least.operands[0];
  const auto largest = std::ranges::find_if(x->users, [](const Node* user) {
    return user->op == Op::kReduceMax && user->result()->type.elements() == 1;
  });
  if (least.result()->type.elements() != 1 || largest == x->users.end() ||
      x->dtype() != DType::kF32 || x->type.elements() < kLeastElements || !IsEpilogueOfLayer(x) ||
      !context.Decide(step::kRangeInEpilogue, least.origins))
    return;
  const std::array results = {least.result(), (*largest)->result()};
  Builder builder(graph, least, least.origins);
  const Expr both = builder.Emit(Op::kExtremes, {x});
  for (Value* result : results)
    Graph::ReplaceUses(result, Reshape(Reduce(result->producer->op, both, {0}), result->shape()));
}

// Computes numbers that follow from such ranges once for each chunk, as [chunks, 1].
class ChunkNumbers {
 public:
  ChunkNumbers(Builder& builder, int64_t chunks) : builder_(builder), chunks_(chunks) {}

  std::optional<Expr> Of(Value* number, int steps = kMostSteps) {
    const Node& node = *number->producer;
    if (number->constant() != nullptr) return Reshape(builder_.Wrap(number), {});
    if (const auto found = known_.find(number); found != known_.end())
      return builder_.Wrap(found->second);
    if (IsWholeRange(node)) return builder_.Wrap(known_[number] = Finished(node));
    if (IsReduce(node.op) && node.operands[0]->producer->op == Op::kExtremes)
      return Reduce(node.op, Expand(builder_.Wrap(node.operands[0]), {chunks_, 2}), {1});
    if (steps == 0 || (!IsElementwise(node.op) && node.op != Op::kReshape)) return std::nullopt;
    std::vector<Value*> operands;
    for (Value* operand : node.operands) {
      const std::optional<Expr> own = Of(operand, steps - 1);
      if (!own) return std::nullopt;
      operands.push_back(*own);
    }
    if (node.op == Op::kReshape) return builder_.Wrap(operands[0]);
    return builder_.Wrap(known_[number] = builder_.Emit(node.op, operands, {}, {number->dtype()}));
  }

 private:
  static constexpr int kMostSteps = 16;

  Expr Finished(const Node& range) {
    const Expr x = builder_.Wrap(range.operands[0]);
    const int64_t rows = RowsOfRange(x);
    // One tensor, so that one kernel finds both.
    Value*& both = known_[x];
    if (both == nullptr)
      both = Concat({Reduce(Op::kReduceMin, x, {-1}), Reduce(Op::kReduceMax, x, {-1})}, -1);
    const Expr own = Slice(builder_.Wrap(both), -1, range.op == Op::kReduceMin ? 0 : 1, 1);
    return Reduce(range.op, Expand(Reshape(own, {1, rows}), {chunks_, rows}), {1});
  }

  Builder& builder_;
  int64_t chunks_;
  absl::flat_hash_map<const Value*, Value*> known_;
};

// Of whole rows, and about one for each multiprocessor.
int64_t CountChunks(const Value* x, const DeviceDescription& device) {
  constexpr int64_t kLeastChunk = 2048;
  const int64_t rows = RowsOfRange(x);
  const int64_t most =
      std::clamp(x->type.elements() / device.multiprocessors, kLeastChunk, kLongestRangeRow);
  int64_t chunks = std::min(CeilDiv(x->type.elements(), most), rows);
  while (rows % chunks != 0) ++chunks;
  return chunks;
}

void FinishInQuantizer(Graph& graph, Node& cast, PassContext& context) {
  using namespace pattern;
  Value* x = nullptr;
  Value* scale = nullptr;
  Value* zero_point = nullptr;
  const auto steps = Is(Op::kAdd, Is(Op::kRound, Is(Op::kDiv, Any(x), Any(scale))),
                        Is(Op::kCast, Any(zero_point)));
  if (cast.result()->dtype() != DType::kU8 ||
      !Is(Op::kCast, Is(Op::kMin, Is(Op::kMax, steps, Exactly(0)), Exactly(255)))(cast.result()) ||
      x->type.rank() < 2 || x->shape() != cast.result()->shape() || x->type.elements() == 0 ||
      scale->type.elements() != 1 || zero_point->type.elements() != 1 ||
      zero_point->dtype() != DType::kU8)
    return;
  Builder builder(graph, cast, cast.origins);
  const int64_t chunks = CountChunks(x, context.options.device);
  ChunkNumbers numbers(builder, chunks);
  const std::optional<Expr> scales = numbers.Of(scale);
  const std::optional<Expr> zero_points = numbers.Of(zero_point);
  if (!scales || !zero_points || scales->rank() == 0 || zero_points->rank() == 0 ||
      !context.Decide(step::kRangeInQuantizer, cast.origins))
    return;
  const Expr runs = Reshape(builder.Wrap(x), {chunks, x->type.elements() / chunks});
  Graph::ReplaceUses(cast.result(), Reshape(Quantize(runs / *scales, *zero_points), x->shape()));
  Graph::ReplaceUses(scale, Reshape(Slice(*scales, 0, 0, 1), scale->shape()));
  Graph::ReplaceUses(zero_point, Reshape(Slice(*zero_points, 0, 0, 1), zero_point->shape()));
}

}  // namespace

void FinishRangesInQuantizers(Graph& graph, PassContext& context) {
  if (std::ranges::count(graph.nodes(), Op::kReduceMin, &Node::op) == 0) return;
  for (Node& node : graph.nodes()) {
    if (node.op == Op::kReduceMin) FindRangeInEpilogue(graph, node, context);
    if (node.op == Op::kCast) FinishInQuantizer(graph, node, context);
  }
  graph.Sort();
  graph.EraseDeadNodes();
}

}  // namespace opf
