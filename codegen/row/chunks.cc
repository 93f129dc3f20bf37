#include "codegen/row/chunks.h"

#include <algorithm>

#include "codegen/row/schedule.h"
#include "codegen/row/variance_match.h"
#include "codegen/scalar/access.h"
#include "codegen/scalar/scalarize.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

constexpr int64_t kStridedChunk = 256;
constexpr int64_t kContiguousChunk = 8192;

// A length near `target` that divides `total` and suits vector loads, or else `target`.
int64_t ChunkLength(int64_t total, int64_t target) {
  if (total <= target) return total;
  for (int64_t length = target; length >= target / 4; length -= 8) {
    if (total % length == 0) return length;
  }
  return target;
}

// Axis 2 of `values` runs along each chunk.
struct Chunks {
  Expr values;
  Ints across;    // The axes of the chunks of one row. The first counts them along `total`.
  int64_t total;  // Of the axis that was cut. Its last chunk is filled up.
};

// Cuts axis 1 in two.
Expr Cut(Expr x, int64_t length, Op op) {
  const int64_t total = x.dim(1).constant();
  const int64_t count = CeilDiv(total, length);
  Shape after(x.rank(), 0);
  after[1] = count * length - total;
  Shape shape = x.shape();
  shape[1] = length;
  shape.insert(shape.begin() + 1, count);
  const Expr identity = x.builder().Constant(ReduceIdentity(op, x.dtype()));
  return Reshape(Pad(x, Shape(x.rank(), 0), after, identity), shape);
}

// As a group of channels does in an image that has its channels last.
bool LiesInShortRuns(const ReduceMaps& maps, int64_t longest_row) {
  constexpr int64_t kShortRun = 16;
  // A second kernel would take longer than reading so few in pieces does.
  constexpr int64_t kFewElements = 1 << 18;
  const std::vector<IndexMap::Axis>& axes = maps.reduced.axes;
  if (axes.size() != 2 || axes[1].stride != 1 || axes[0].extent < kShortRun ||
      maps.kept.extent() * maps.reduced.extent() <= kFewElements)
    return false;
  const int64_t run = axes[1].extent;
  return run < kShortRun || (run <= kStridedChunk &&
                             (run % kMinCoalescedRun != 0 || maps.reduced.extent() > longest_row));
}

std::optional<Chunks> CutIntoChunks(Rewriter& r, Expr x) {
  const Op op = r.node().op;
  const Ints& axes = r.node().reduce().axes;
  const ReduceMaps maps = SplitAxes(x->type.sizes(), axes);
  const int64_t longest_row = r.options().device.architecture().longest_row;
  const int64_t rows = maps.kept.extent();
  const int64_t columns = maps.reduced.extent();
  if (LiesInShortRuns(maps, longest_row)) {
    const auto [total, pitch] = maps.reduced.axes[0];
    const int64_t run = columns / total;
    const Expr runs =
        Reshape(Convert(x, Widened(x.dtype())), {rows * run / pitch, total, pitch / run, run});
    return Chunks{Cut(runs, ChunkLength(total, kStridedChunk), op), {1, 4}, total};
  }
  const bool strided = !maps.kept.axes.empty() && maps.kept.axes.back().stride == 1 &&
                       maps.kept.axes.back().extent >= kMinCoalescedRun;
  if (columns <= (strided ? kLongestStridedRow : longest_row)) return std::nullopt;
  Ints order = Range(0, x.rank());
  std::ranges::stable_partition(order,
                                [&](int64_t axis) { return std::ranges::count(axes, axis) == 0; });
  const Expr matrix = Reshape(Transpose(Convert(x, Widened(x.dtype())), order), {rows, columns});
  if (!strided)
    return Chunks{Cut(matrix, ChunkLength(columns, kContiguousChunk), op), {1}, columns};
  // Neighbouring rows of the first kernel must stay neighbours in memory.
  return Chunks{
      Transpose(Cut(matrix, ChunkLength(columns, kStridedChunk), op), {1, 0, 2}), {0}, columns};
}

Replacement SplitReduction(Rewriter& r) {
  const Op op = r.node().op;
  const std::optional<Chunks> chunks = CutIntoChunks(r, r.operand(0));
  if (!chunks) return {};
  const Expr total = Reduce(op, Reduce(op, chunks->values, {2}), chunks->across);
  return Reshape(Convert(total, r.root().dtype()), r.root().shape());
}

// To each chunk's own squared deviations, it adds those of its mean from the row's.
Replacement SplitVariance(Rewriter& r) {
  if (r.operand(0)->type.elements() == 0) return {};
  Value* operand = DeviationsOperand(r.node());
  if (operand == nullptr || IsHalf(operand->dtype()) || !IsFloat(operand->dtype())) return {};
  const std::optional<Chunks> chunks = CutIntoChunks(r, r.Wrap(operand));
  if (!chunks) return {};
  const Expr x = chunks->values;
  const auto along = [&](int64_t axis, const Ints& values) {
    Ints sizes(x.rank(), 1);
    sizes[axis] = std::ssize(values);
    return r.Constant(Tensor::Of(x.dtype(), sizes, values));
  };
  const int64_t length = x.dim(2).constant();
  Ints filled(CeilDiv(chunks->total, length), length);
  filled.back() -= length * std::ssize(filled) - chunks->total;
  const bool is_even = filled.back() == length;
  const Expr counts =
      is_even ? x.Literal(static_cast<double>(length)) : along(chunks->across[0], filled);
  const Expr sums = Reduce(Op::kReduceSum, x, {2});
  Expr own = x - sums / counts;
  if (!is_even)
    own = Where(Apply(Op::kLess, along(2, Range(0, length)), counts), own, x.Literal(0));
  const Expr mean =
      Reduce(Op::kReduceSum, sums, chunks->across) / static_cast<double>(ReductionLength(r.node()));
  // With the chunks' means in it, the second kernel could come to compute those for the first.
  const Expr apart = (sums - mean * counts) / counts;
  const Expr within =
      Reduce(Op::kReduceSum, Reduce(Op::kReduceSum, own * own, {2}), chunks->across);
  const Expr between = Reduce(Op::kReduceSum, apart * apart * counts, chunks->across);
  return Reshape(within + between, r.root().shape());
}

}  // namespace

Rule SplitReductionRule() {
  return {"split-reduction",
          {Op::kReduceSum, Op::kReduceProd, Op::kReduceMax, Op::kReduceMin},
          SplitReduction};
}

Rule SplitVarianceRule() {
  return {"split-variance", {Op::kReduceSum}, SplitVariance, Numerics::kReorders};
}

}  // namespace opf
