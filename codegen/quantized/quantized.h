// Quantized layers on fp16 tensor cores. fp16 holds every 8-bit integer, and fp32 their sums.
#pragma once

#include "passes/rewrite/rewriter.h"

namespace opf {

// Every integer up to these is exact. Below the second, tensor cores have nothing to truncate, in
// whatever order they add.
inline constexpr double kExactInFp16 = 0x1p11;
inline constexpr double kExactInFp32 = 0x1p24;

// A layer of dequantized operands multiplies their integers, and scales the sums.
Rule ScalesAfterProductRule();
// For products that the model has in int32.
Rule IntegerMatMulRule();
Rule IntegerConvRule();

// Quantizing with the scale that a value was dequantized with gives its integers back.
Rule SameScaleRule();
Rule QuantizeByReciprocalRule();
// Quantized values pass from layer to layer as fp16, and never become an integer type.
void KeepStepsAsHalves(Graph& graph, PassContext& context);

// It must see the quantizers before constants are folded.
Pass QuantizedLayersPass();

}  // namespace opf
