// A source model as the two parts in which a plan file holds it. Saved as model.onnx and
// weights.bin, they are a standard ONNX model.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "frontend/model/source_model.h"

namespace opf {

struct PackedModel {
  std::string message;
  // The external data, one piece after another. They are the model's own memory.
  std::vector<std::string_view> weights;
};

PackedModel PackModel(const SourceModel& model);

}  // namespace opf
