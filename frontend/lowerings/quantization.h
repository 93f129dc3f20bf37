// The formulas that the quantized operators share.
#pragma once

#include "frontend/lowerings/families.h"

namespace opf {

// In fp32, or in fp64 if it has that type.
Expr Real(Expr x);
// What a Cast with the attributes of `op` gives, in the wide type of the narrow `dtype`.
Expr CastToNarrow(OnnxOp& op, Expr x, DType dtype);

// Rounds `steps`, adds the zero point and saturates to its type.
Expr Quantize(Expr steps, Expr zero_point);
// The inputs `scale` and `zero_point` hold one number each, and the second may be omitted.
Expr Dequantized(OnnxOp& op, Expr x, int scale, int zero_point);

// The number of blocks that cover `size` elements.
Dim BlockCount(const Dim& size, int64_t block);
// Repeats the value of each block on `axis` for its elements, of which there are `size` in all.
Expr RepeatForBlocks(Expr values, int64_t axis, int64_t block, const Dim& size);

// The width of packed weights.
int64_t ReadBits(OnnxOp& op, std::string_view attribute = "bits");
// `x`, which must be u8. `what` names it in an error.
Expr CheckedBytes(Expr x, std::string_view what);
// The default zero point of unsigned codes.
double MiddleCode(int64_t bits);
// In the type of the scales. Each operand has one element for each weight.
Expr DecodeBlocks(Expr codes, Expr zero_points, Expr scales);

// Quantizes `x` by its range, and multiplies it by i32 weights whose zero point is subtracted.
Expr DynamicallyQuantizedMatMul(Expr x, Expr weights, Expr weight_scale);

// The inputs of `op` that hold a quantized operand. The zero point may be omitted.
struct QuantizedInput {
  int values, scale, zero_point;
};
// The exact sums of a @ b, times the scales. `b` may have a scale for each column.
Expr DequantizedMatMul(OnnxOp& op, const QuantizedInput& a, const QuantizedInput& b);

}  // namespace opf
