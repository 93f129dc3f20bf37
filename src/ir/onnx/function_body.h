// The lowering of last resort: the body that the ONNX standard gives an operator.
#pragma once

#include "ir/onnx/importer.h"
#include "ir/onnx/lowering.h"

namespace opf {

bool HasFunctionBody(const opfuse_onnx::NodeProto& node, int opset);
Results LowerFunctionBody(OnnxOp& op, FloatTypes floats);

}  // namespace opf
