// Quantized layers multiply their steps, on 8-bit tensor cores where a GEMM suits them, and
// otherwise on those for fp16. Integer sums are exact either way.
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

// With no more between them than a quantizer's own scale and zero point.
bool LeadsToQuantizer(const Value* value);
// Quantizing with the scale that a value was dequantized with gives its integers back.
Rule SameScaleRule();
Rule QuantizeUnroundedRule();
Rule QuantizeByReciprocalRule();
// A ReLU between two like quantizers moves in front of the first, and the second goes.
Rule QuantizeOnceRule();
// Where a product reads bytes with their zero point taken off, all else reads those bytes too.
void ShareCenteredBytes(Graph& graph);

// Each reader widens the bytes by itself, so that the fuser stores no floats of them.
void CopyDequantizers(Graph& graph);

void FinishRangesInQuantizers(Graph& graph, PassContext& context);

// Only the packed form of 4-bit and 8-bit weights stays in memory.
Rule PackedWeightsRule();

// It must see the quantizers before constants are folded.
Pass QuantizedLayersPass();

}  // namespace opf
