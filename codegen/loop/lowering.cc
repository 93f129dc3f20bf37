#include "codegen/loop/lowering.h"

#include <algorithm>

#include "codegen/library/cudnn.h"
#include "codegen/scalar/integer_ranges.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// An outer product has no sums, so it fuses as elementwise work does.
Replacement MatMulAsMul(Rewriter& r) {
  const Node& node = r.node();
  const MatMulShape shape = MeasureMatMul(node);
  if (shape.k != 1 || !r.options().fuse || node.operands.size() == 3 || node.matmul().alpha != 1 ||
      r.operand(0).dtype() != r.root().dtype()) {
    return {};
  }
  const auto as = [&](int side, const Shape& matrix) {
    Shape whole = BatchOf(r.operand(side).shape());
    whole.insert(whole.end(), matrix.begin(), matrix.end());
    return Reshape(r.operand(side), whole);
  };
  return as(0, {shape.m, 1}) * as(1, {1, shape.n});
}

// Where the image has its channels last, neighbouring threads want the weights of neighbouring
// ones.
Replacement DepthwiseChannelsLast(Rewriter& r) {
  const Node& image = *r.operand(0)->producer;
  const Expr weights = r.operand(1);
  if (!IsShortDepthwise(r.node()) || SuitsCudnn(r.node(), r.options()) ||
      image.op != Op::kTranspose || image.transpose().order[1] != weights.rank() - 1 ||
      weights->constant() == nullptr) {
    return {};
  }
  Ints to_last = Range(0, weights.rank());
  Ints back = to_last;
  std::ranges::rotate(to_last, to_last.begin() + 1);
  std::ranges::rotate(back, back.end() - 1);
  Node& view = r.EmitNode(Op::kTranspose, {Transpose(weights, to_last)}, attr::Transpose{back},
                          {weights->type});
  view.role = Role::kUndoesLayout;
  return r.WithOperands({r.operand(0), view.result()});
}

// Through views of its own.
Expr Narrowed(Rewriter& r, Value* indices) {
  const Node& view = *indices->producer;
  if (!IsView(view.op)) return Cast(r.Wrap(indices), DType::kI16);
  return r.Emit(view.op, {Narrowed(r, view.operands[0])}, view.attributes,
                {DType::kI16, indices->shape()});
}

// A large table would take longer to read than what it points to.
Replacement NarrowIndices(Rewriter& r) {
  constexpr int64_t kLeastElements = 1 << 12;
  std::vector<Value*> operands = r.node().operands;
  for (Value*& indices : std::span(operands).subspan(1)) {
    const Value* table = BeforeViews(indices);
    if (table->dtype() == DType::kI64 && table->type.elements() >= kLeastElements &&
        table->constant() != nullptr && FitsIn(table, DType::kI16))
      indices = Narrowed(r, indices);
  }
  return operands == r.node().operands ? Replacement() : r.WithOperands(std::move(operands));
}

}  // namespace

Rule NarrowIndicesRule() { return {"narrow-indices", {Op::kTake}, NarrowIndices}; }

Rule OuterProductRule() { return {"product-as-mul", {Op::kMatMul}, MatMulAsMul}; }

Rule DepthwiseChannelsLastRule() {
  return {"depthwise-channels-last", {Op::kConv}, DepthwiseChannelsLast};
}

}  // namespace opf
