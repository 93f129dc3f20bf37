#include "codegen/library/lowering.h"

#include <algorithm>

#include "codegen/library/cudnn.h"
#include "ir/graph/infer.h"

namespace opf {
namespace {

Expr Rebuilt(Rewriter& r, Expr x, Expr weights, const Shape& pads, const Shape& shape) {
  attr::Conv attributes = r.node().conv();
  attributes.pads = pads;
  return r.Emit(r.node().op, {x, weights}, std::move(attributes), {x.dtype(), shape});
}

// cuDNN pads both ends alike, so other padding becomes a Pad before, or a Slice after.
Replacement SeparatePadding(Rewriter& r) {
  if (!SuitsCudnn(r.node(), r.options())) return {};
  const ConvShape conv = ConvShape::Of(r.node());
  if (conv.is_symmetric()) return {};
  const Shape no_pads(conv.pads.size(), 0);
  Shape reach = r.root().shape();  // How far the windows extend, from the first pad on.
  for (size_t axis = 0; axis < conv.pads.size(); ++axis) {
    reach[axis + 2] = (conv.narrow[axis] - 1) * conv.strides[axis] + conv.span(axis);
  }
  // Shifts `x` by the pads, forward or back, and cuts or fills it to `shape`.
  const auto fit = [&](Expr x, int64_t direction, const Shape& shape) {
    for (int axis = 2; axis < x.rank(); ++axis) {
      const int64_t shift = direction * conv.pads[axis - 2];
      Shape before(x.rank(), 0);
      Shape after(x.rank(), 0);
      before[axis] = Max(shift, 0);
      after[axis] = Max(shape[axis] - shift - x.dim(axis), 0);
      x = Slice(Pad(x, before, after, x.Literal(0)), axis, Max(-shift, 0), shape[axis]);
    }
    return x;
  };
  if (conv.transposed)
    return fit(Rebuilt(r, r.operand(0), r.operand(1), no_pads, reach), -1, r.root().shape());
  return Rebuilt(r, fit(r.operand(0), 1, reach), r.operand(1), no_pads, r.root().shape());
}

Replacement AvoidFaultyKernels(Rewriter& r) {
  const DType dtype = r.root().dtype();
  if (!IsHalf(dtype) || !SuitsCudnn(r.node(), r.options()) ||
      MayUseTensorCores(ConvShape::Of(r.node()), r.options().device)) {
    return {};
  }
  return Convert(Rebuilt(r, Convert(r.operand(0), DType::kF32), Convert(r.operand(1), DType::kF32),
                         r.node().conv().pads, r.root().shape()),
                 dtype);
}

// The library has one batch stride: an operand has the whole batch, or one matrix.
Replacement ExpandBatch(Rewriter& r) {
  const Shape batch = BatchOf(r.root().shape());
  for (const int side : {0, 1}) {
    const Expr operand = r.operand(side);
    const Dim matrices = Product(BatchOf(operand.shape()));
    if (matrices == 1 || matrices == Product(batch)) continue;
    Shape shape = batch;
    shape.insert(shape.end(), {operand.dim(-2), operand.dim(-1)});
    std::vector<Value*> operands = r.node().operands;
    operands[side] = Expand(operand, shape);
    return r.WithOperands(std::move(operands));
  }
  return {};
}

// The library adds a stored row or a full matrix, and no row in fp64.
Replacement FitAddend(Rewriter& r) {
  if (r.node().operands.size() < 3) return {};
  const Expr addend = r.operand(2);
  const Type& type = r.root()->type;
  if (addend->type.elements() == type.elements()) return {};
  if (!IsBias(addend.shape(), type.shape) || type.dtype == DType::kF64) {
    return r.WithOperands({r.operand(0), r.operand(1)}) + addend;
  }
  if (Product(addend.shape()) == type.shape.back()) return {};
  return r.WithOperands(
      {r.operand(0), r.operand(1), Expand(Reshape(addend, {}), {type.shape.back()})});
}

}  // namespace

Rule ExpandBatchRule() { return {"expand-batch", {Op::kMatMul}, ExpandBatch}; }

Rule FitAddendRule() { return {"fit-addend", {Op::kMatMul}, FitAddend}; }

std::vector<Rule> CudnnRules() {
  return {
      {"separate-padding", {Op::kConv, Op::kConvTranspose}, SeparatePadding},
      {"avoid-faulty-cudnn-kernels", {Op::kConv, Op::kConvTranspose}, AvoidFaultyKernels},
  };
}

}  // namespace opf
