// Brings a model to a newer opset.
#pragma once

#include "frontend/model/proto.h"

namespace opf {

// Changes the nodes and the versions. `with_data` is `model` with the data of small constants,
// which decide shapes.
void UpgradeOpset(pb::ModelProto& model, const pb::ModelProto& with_data, int from, int to);

}  // namespace opf
