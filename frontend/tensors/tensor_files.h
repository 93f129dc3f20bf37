// Inputs and outputs as files: .pb as in ONNX's test data, or .npy.
#pragma once

#include <vector>

#include "frontend/model/source_model.h"
#include "frontend/tensors/tensor_proto.h"

namespace opf {

Tensor ReadTensorByExtension(const Path& path);

// The files input_N.pb or input_N.npy. A tensor whose name the model lacks goes by position.
std::vector<NamedTensor> ReadInputFolder(const SourceModel& model, const Path& folder);
// The same for output_N.
std::vector<NamedTensor> ReadOutputFolder(const SourceModel& model, const Path& folder);

// As input_N.pb.
void WriteInputFolder(const std::vector<NamedTensor>& inputs, const Path& folder);
// As output_N.pb or output_N.npy; `format` is "pb" or "npy".
void WriteOutputFolder(const std::vector<NamedTensor>& outputs, const Path& folder,
                       std::string_view format);

}  // namespace opf
