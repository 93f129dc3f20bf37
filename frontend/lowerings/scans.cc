// Running sums and products, as reductions of short blocks.
#include "frontend/lowerings/families.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

// Each element costs this many operations, and a row needs a level for each power of it.
constexpr int64_t kBlock = 16;

// A symbolic length cannot say how many it needs. With these, the last level's quadratic cost
// passes that of the first at 268 million elements.
constexpr int kLevelsOfFreeLength = 3;

// Scans the last axis. An exclusive scan leaves out the element itself.
Expr Scan(Op reduce, Expr x, bool exclusive, int level = 0) {
  const Expr identity = x.builder().Constant(ReduceIdentity(reduce, x.dtype()));
  const Dim& length = x.dim(-1);
  if (length.is_constant() ? length.constant() <= kBlock : level == kLevelsOfFreeLength) {
    const Expr counts = Apply(exclusive ? Op::kLess : Op::kLessOrEqual, x.builder().Iota({length}),
                              x.builder().Iota({length, 1}));
    return Reshape(Reduce(reduce, Where(counts, Unsqueeze(x, {-2}), identity), {-1}), x.shape());
  }
  const Shape outer = DimsOf(x, 0, x.rank() - 1);
  const Dim count = FloorDiv(length + (kBlock - 1), kBlock);
  const Dim padded = count * kBlock;
  const Expr blocks =
      Reshape(Pad(x, Shape(x.rank(), 0), Join(Shape(outer.size(), 0), {padded - length}), identity),
              Join(outer, {count, kBlock}));
  const Expr totals = Squeeze(Reduce(reduce, blocks, {-1}), {-1});
  const Expr carried = Unsqueeze(Scan(reduce, totals, /*exclusive=*/true, level + 1), {-1});
  const Expr scanned = Apply(Combiner(reduce), carried, Scan(reduce, blocks, exclusive));
  return Slice(Reshape(scanned, Join(outer, {padded})), -1, 0, length);
}

Expr LowerScan(OnnxOp& op, Op reduce) {
  const int64_t axis = op.InputDim(1).constant();
  const auto orient = [&](Expr x) { return op.Flag("reverse") ? Flip(x, -1) : x; };
  const Expr rows = orient(MoveAxis(op.input(), axis, -1));
  return MoveAxis(orient(Scan(reduce, rows, op.Flag("exclusive"))), -1, axis);
}

}  // namespace

void AddScans(LoweringTable& table) {
  table.Add("CumSum", Form::kWidened, [](OnnxOp& op) { return LowerScan(op, Op::kReduceSum); });
  table.Add("CumProd", Form::kWidened, [](OnnxOp& op) { return LowerScan(op, Op::kReduceProd); });
}

}  // namespace opf
