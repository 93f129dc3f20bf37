// The lowering of last resort: the body that the ONNX standard gives an operator.
#pragma once

#include "frontend/import/importer.h"
#include "frontend/import/lowering.h"

namespace opf {

bool HasFunctionBody(const opfuse_onnx::NodeProto& node, int opset);
Results LowerFunctionBody(OnnxOp& op, FloatTypes floats);

}  // namespace opf
