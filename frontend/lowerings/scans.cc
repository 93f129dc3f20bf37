// Running sums and products, as reductions of short blocks.
#include "frontend/lowerings/families.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

// Each element costs this many operations, and a row needs a level for each power of it.
constexpr int64_t kBlock = 16;

// Scans the last axis. An exclusive scan leaves out the element itself.
Expr Scan(Op reduce, Expr x, bool exclusive) {
  const Expr identity = x.builder().Constant(ReduceIdentity(reduce, x.dtype()));
  const Dim& length = x.dim(-1);
  // A body with a symbolic size only serves `optimize`, and never runs.
  if (!length.is_constant() || length.constant() <= kBlock) {
    const Expr counts = Apply(exclusive ? Op::kLess : Op::kLessOrEqual, x.builder().Iota({length}),
                              x.builder().Iota({length, 1}));
    return Reshape(Reduce(reduce, Where(counts, Unsqueeze(x, {-2}), identity), {-1}), x.shape());
  }
  const Shape outer = DimsOf(x, 0, x.rank() - 1);
  const int64_t padded = RoundUp(length.constant(), kBlock);
  const Expr blocks =
      Reshape(PadAxis(x, -1, 0, padded - length, identity), Join(outer, {padded / kBlock, kBlock}));
  const Expr totals = Squeeze(Reduce(reduce, blocks, {-1}), {-1});
  const Expr carried = Unsqueeze(Scan(reduce, totals, /*exclusive=*/true), {-1});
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
