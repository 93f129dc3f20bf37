#include "codegen/indexing/lowering.h"

#include <algorithm>
#include <cmath>

#include "codegen/indexing/kernels.h"
#include "ir/eval/evaluator.h"
#include "ir/sizes/index_map.h"
#include "passes/rules/rules.h"
#include "support/error.h"

namespace opf {
namespace {

// These bound the search for constant indices, and the table that is made of them.
constexpr size_t kMostIndexNodes = 512;
constexpr int64_t kMostIndexElements = int64_t{1} << 24;
constexpr int64_t kMostFoldedElements = int64_t{1} << 18;
constexpr int64_t kMostTableRows = int64_t{1} << 22;
// Looking at each of so few is cheaper than a launch that sorts them.
constexpr int64_t kMostUnsortedUpdates = 16;

// `data`, with `updates` combined into it where `mask` holds.
Expr Updated(Op scatter, Expr mask, Expr data, Expr updates) {
  return Where(mask, scatter == Op::kScatter ? updates : Apply(Combiner(scatter), data, updates),
               data);
}

// PyTorch exports `x[a:b, c:d] = y` as a scatter of rows that fill a box in order.
std::optional<Expr> IntoBox(Rewriter& r, const Ints& rows) {
  const Expr data = r.operand(0);
  const int64_t length = r.operand(2).dim(1).constant();
  const Ints sizes = data->type.sizes();
  const Ints strides = RowMajorStrides(sizes);
  Ints box;
  Shape before;
  Shape after;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const int64_t first = rows.front() * length / strides[axis] % sizes[axis];
    const int64_t last = (rows.back() * length + length - 1) / strides[axis] % sizes[axis];
    if (last < first) return std::nullopt;
    box.push_back(last - first + 1);
    before.emplace_back(first);
    after.emplace_back(sizes[axis] - 1 - last);
  }
  if (Product(box) != std::ssize(rows) * length) return std::nullopt;
  const auto position = [&](int64_t in_box) {
    int64_t at = rows.front() * length;
    for (size_t axis = box.size(); axis-- > 0; in_box /= box[axis])
      at += in_box % box[axis] * strides[axis];
    return at;
  };
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (position(i * length) != rows[i] * length) return std::nullopt;
  }
  const Expr updates = Reshape(r.operand(2), ToShape(box));
  if (box == sizes && r.node().op == Op::kScatter) return updates;
  const Expr inside = Expand(r.Scalar(DType::kBool, 1), updates.shape());
  return Updated(r.node().op, Pad(inside, before, after, inside.Literal(0)), data,
                 Pad(updates, before, after, data.Literal(0)));
}

// Each row reads which update it gets, if it needs only one.
std::optional<Expr> ThroughTable(Rewriter& r, const Ints& rows) {
  const Expr updates = r.operand(2);
  const int64_t count = r.root()->type.elements() / updates.dim(1).constant();
  if (count > kMostTableRows) return std::nullopt;
  Ints sources(count, -1);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (std::exchange(sources[rows[i]], i) >= 0 && r.node().op != Op::kScatter) return std::nullopt;
  }
  const Expr table = r.Constant(Tensor::Vector(sources));
  const Expr mask = Reshape(Apply(Op::kGreaterOrEqual, table, 0), {count, 1});
  const Expr matrix = Reshape(r.operand(0), {count, updates.dim(1)});
  return Reshape(Updated(r.node().op, mask, matrix, Take(updates, {table})), r.root().shape());
}

// With constant indices a scatter is elementwise work, and fuses as such.
Replacement ScatterIntoPlace(Rewriter& r) {
  if (r.operand(2)->type.elements() == 0 || r.root()->type.elements() == 0) return {};
  const std::optional<Tensor> known =
      EvaluateIfConstant(r.operand(1), kMostIndexNodes, kMostIndexElements);
  if (!known) return {};
  if (const auto folded = EvaluateIfConstant(r.root(), kMostIndexNodes, kMostFoldedElements))
    return r.Constant(*folded);
  if (!r.options().fuse || (r.root().dtype() == DType::kBool && r.node().op != Op::kScatter))
    return {};
  const Ints rows = known->ToVector<int64_t>();
  std::optional<Expr> result = IntoBox(r, rows);
  if (!result) result = ThroughTable(r, rows);
  return result ? *result : Replacement();
}

Replacement SortUpdates(Rewriter& r) {
  if (r.operand(2)->type.elements() == 0) return r.operand(0);
  const Expr rows = r.operand(1);
  if (r.node().operands.size() == 4 || rows.dim(0).constant() <= kMostUnsortedUpdates) return {};
  const bool is_narrow = r.root()->type.elements() <= INT32_MAX;
  const Expr order =
      TopK(Cast(rows, is_narrow ? DType::kI32 : DType::kI64), rows.dim(0), /*largest=*/false);
  return r.WithOperands({r.operand(0), rows, r.operand(2), order});
}

// The best element of each chunk on the last axis, which is dropped. NaN counts as the largest.
Expr BestOfChunks(Expr chunks, bool largest) {
  const Ints last = {chunks.rank() - 1};
  Expr best = Reduce(largest ? Op::kReduceMax : Op::kReduceMin, chunks, last);
  if (!largest && IsFloat(chunks.dtype())) {
    const Expr is_nan = Apply(Op::kIsNaN, chunks);
    const Expr least =
        Reduce(Op::kReduceMin, Where(is_nan, chunks.Literal(HUGE_VAL), chunks), last);
    const Expr all_nan = Reduce(Op::kReduceMin, Cast(is_nan, DType::kI32), last);
    best = Where(Cast(all_nan, DType::kBool), chunks.Literal(NAN), least);
  }
  return Reshape(best, {best.dim(0), best.dim(1)});
}

// The k best elements lie in the k chunks with the best leaders, so only those are sorted. That
// takes more launches, and pays where sorting all would keep the GPU busy.
Replacement TopKOfLeaders(Rewriter& r) {
  constexpr int64_t kLeastElements = int64_t{1} << 21;
  constexpr int64_t kLeastChunk = 8;
  constexpr int64_t kMostChunk = 128;
  const Type& type = r.operand(0)->type;
  const int64_t k = r.root().dim(-1).constant();
  const int64_t length = type.sizes().back();
  if (!r.options().fuse || r.node().top_k().run > 0 || k == 0 || type.elements() < kLeastElements ||
      length > INT32_MAX)
    return {};
  int64_t chunk = kMostChunk;
  while (chunk > 1 &&
         ((k + 1) * chunk > LongestSortedRun(type.dtype) || k * chunk > 2 * length / chunk))
    chunk /= 2;
  if (chunk < kLeastChunk) return {};
  const bool largest = r.node().top_k().largest;
  const int64_t rows = type.elements() / length;
  const int64_t chunks = length / chunk;
  const Expr data = Reshape(r.operand(0), {rows, length});
  const Expr leaders =
      BestOfChunks(Reshape(Slice(data, 1, 0, chunks * chunk), {rows, chunks, chunk}), largest);
  const Expr firsts = Reshape(TopK(leaders, k, largest), {rows, k, 1}) * static_cast<double>(chunk);
  Expr candidates = Reshape(firsts + r.Iota({chunk}), {rows, k * chunk});
  if (const int64_t rest = length % chunk; rest > 0) {
    const Expr tail = r.Iota({rest}) + static_cast<double>(chunks * chunk);
    candidates = Concat({candidates, Expand(tail, {rows, rest})}, 1);
  }
  const attr::TopK among{.largest = largest, .run = candidates.dim(1).constant(), .kept = k};
  return Reshape(r.Emit(Op::kTopK, {data, candidates}, among, {DType::kI64, {rows, k}}),
                 r.root().shape());
}

// A row that does not fit on chip is sorted in runs. The best of those are then sorted again if
// they are few, and else merged pair by pair.
Replacement SplitTopK(Rewriter& r) {
  const int64_t longest = LongestSortedRun(r.operand(0).dtype());
  const int64_t k = r.root().dim(-1).constant();
  int64_t count = r.operand(0).dim(-1).constant();
  if (r.node().top_k().run > 0 || count <= longest || r.root()->type.elements() == 0) return {};
  if (count > INT32_MAX)
    throw Unsupported(Describe(r.origins()), ": it sorts more than ", INT32_MAX, " elements");
  std::vector<Value*> operands = {r.operand(0)};
  attr::TopK step{.largest = r.node().top_k().largest, .run = longest};
  for (;;) {
    step.kept = std::min(k, step.run);
    const bool is_last = count <= step.run;
    count = count / step.run * step.kept + std::min(step.kept, count % step.run);
    Type type = r.root()->type;
    type.shape.back() = count;
    const Expr best = r.Emit(Op::kTopK, operands, step, type);
    if (is_last) return best;
    operands = {r.operand(0), best};
    step.merges = 4 * k > longest;
    if (step.merges) step.run = 2 * step.kept;
  }
}

}  // namespace

void LowerIndexing(Graph& graph, PassContext& context) {
  static const std::vector<Op> kScatters = {Op::kScatter, Op::kScatterAdd, Op::kScatterMul,
                                            Op::kScatterMax, Op::kScatterMin};
  static const std::vector<Rule> kRules = {
      FoldConstantsRule(),
      {"scatter-into-place", kScatters, ScatterIntoPlace},
      {.name = "sort-updates", .roots = kScatters, .apply = SortUpdates, .is_required = true},
      {"top-k-of-leaders", {Op::kTopK}, TopKOfLeaders},
      {.name = "split-top-k", .roots = {Op::kTopK}, .apply = SplitTopK, .is_required = true}};
  Rewrite(graph, kRules, context);
}

}  // namespace opf
