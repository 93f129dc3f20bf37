// ONNX's shape inference, without its known faults.
#pragma once

#include "frontend/model/proto.h"

namespace opf {

// Before it, ONNX's inference counts a last window that `ceil_mode` drops.
inline constexpr int kFirstOpsetWithRightPools = 22;

void InferValueInfo(pb::ModelProto& model);

}  // namespace opf
