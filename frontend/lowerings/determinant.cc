// Det, by Gaussian elimination with partial pivoting, in fp64.
#include "frontend/lowerings/families.h"
#include "ir/graph/loop.h"

namespace opf {
namespace {

constexpr int64_t kMostUnrolledColumns = 16;

struct Elimination {
  Expr matrices;  // [batch, n, n]. Nothing reads the rows that are done.
  Expr product;   // [batch, 1, 1]

  void TakeStep(Expr step) {
    const Expr row = Positions(matrices, 1);
    const auto column_of = [&](Expr x) { return Unsqueeze(Take(x, {step}, /*axis=*/2), {2}); };
    const Expr sizes = Apply(Op::kAbs, column_of(matrices));
    const Expr best = ArgExtreme(Where(Apply(Op::kLess, row, step), sizes.Literal(-1), sizes), 1,
                                 Op::kReduceMax, /*last=*/false);
    const Expr pivot_row = Take(matrices, {Positions(Squeeze(best, {2}), 0), Squeeze(best, {2})});
    const Expr pivot = column_of(pivot_row);
    const Expr rest = Where(Apply(Op::kEqual, row, best),
                            Unsqueeze(Take(matrices, {step}, /*axis=*/1), {1}), matrices);
    const Expr factors = Where(Apply(Op::kEqual, pivot, 0), pivot, column_of(rest) / pivot);
    matrices = rest - factors * pivot_row;
    product = product * Where(Apply(Op::kEqual, best, step), pivot, -pivot);
  }
};

Expr Det(OnnxOp& op) {
  Builder& builder = op.builder();
  const Shape batch = DimsOf(op.input(), 0, op.input().rank() - 2);
  const int64_t size = op.input().dim(-1).constant();
  const Expr x = op.input(0, Join(batch, {size, size}));
  Elimination state{Reshape(Cast(x, DType::kF64), {Product(batch), size, size}),
                    Expand(builder.Scalar(DType::kF64, 1), {Product(batch), 1, 1})};
  if (size <= kMostUnrolledColumns) {
    for (int64_t step = 0; step < size; ++step) state.TakeStep(builder.Size(step));
  } else {
    const LoopTracer tracer(builder, {state.matrices, state.product});
    state = {tracer.state(0), tracer.state(1)};
    state.TakeStep(tracer.iteration());
    const auto last = tracer.Finish({state.matrices, state.product}, size, /*has_condition=*/false);
    if (!last) throw Unsupported("large matrices need exact sizes");
    state.product = last->back();
  }
  return Reshape(Cast(state.product, x.dtype()), batch);
}

}  // namespace

void AddDeterminant(LoweringTable& table) { table.Add("Det", Form::kComposite, Det); }

}  // namespace opf
