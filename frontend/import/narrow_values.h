// Values of the narrow types (ir/tensor/narrow.h) in a graph that is to run. A lowering reads and
// gives them in a wide type that holds them exactly. Only the model's own inputs, outputs and
// constants are packed. `optimize` keeps every node on such a value as it is.
#pragma once

#include <optional>
#include <vector>

#include "frontend/import/onnx_op.h"

namespace opf {

// None if the node has no narrow value, or its operator takes none.
std::optional<NarrowTypes> FindNarrowTypes(const opfuse_onnx::NodeProto& proto,
                                           const std::vector<Value*>& inputs);

// A constant stays packed, as bytes that primitives decode.
Expr WidenNarrow(Expr x);
// The elements of `wide` are values of `dtype`. Packing them is dead unless the model gives them
// out.
Expr PackNarrow(Expr wide, DType dtype);

// Splits each byte into codes of `bits` bits, from its low bits up. The last axis grows.
Expr UnpackBits(Expr bytes, int64_t bits);

}  // namespace opf
