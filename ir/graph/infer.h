// The type rules of the primitives.
#pragma once

#include <vector>

#include "ir/graph/graph.h"

namespace opf {

// The result type of a primitive, or an error that says which operand is wrong. `declared` gives
// what the operands do not: the element type of a Cast, a Convert or a MatMul, and the shape of
// Dims, an Iota, a Reshape, an Expand, a Slice, a Window, a Pad, a convolution or an indexing op.
Type InferType(Op op, const std::vector<Value*>& operands, const Attributes& attributes,
               const Type& declared);

// A MatMul as `batch` matmuls of [m,k] by [k,n].
struct MatMulShape {
  Shape batch;
  Dim m, n, k;
};
MatMulShape MeasureMatMul(const Shape& a, const Shape& b, const attr::MatMul& attributes);
inline MatMulShape MeasureMatMul(const Node& matmul) {
  return MeasureMatMul(matmul.operands[0]->shape(), matmul.operands[1]->shape(), matmul.matmul());
}

// The axes of a MatMul operand before its last two.
inline Shape BatchOf(const Shape& operand) { return {operand.begin(), operand.end() - 2}; }

// Whether `addend` is one row, or one number, that a matmul of `shape` adds to each row.
bool IsBias(const Shape& addend, const Shape& shape);

}  // namespace opf
