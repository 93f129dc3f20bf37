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

// Whether a MatMul or a GEMM widens bytes: integers to int32, with a signed `b`, or fp8 codes to
// fp32.
bool HasByteOperands(const Node& matmul);

// Of the `k` codes in each row of packed `words`.
inline int64_t CodeBits(const Value* words, const Dim& k) {
  return 32 * words->shape().back().constant() / k.constant();
}
// Where the nth code of a word begins. Neighbours of 4 bits lie 16 apart, as an fp16 pair does.
inline int64_t CodeShift(int64_t nth, int64_t bits) {
  return bits == 4 ? nth / 2 * 4 + nth % 2 * 16 : nth * bits;
}

// The axes of a MatMul operand before its last two.
inline Shape BatchOf(const Shape& operand) { return {operand.begin(), operand.end() - 2}; }

// Whether `addend` is one row, or one number, that a matmul of `shape` adds to each row.
bool IsBias(const Shape& addend, const Shape& shape);

}  // namespace opf
