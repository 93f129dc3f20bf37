// Many sets of inputs in one folder. They are read one at a time, as they need not fit in memory.
#pragma once

#include <vector>

#include "frontend/model/source_model.h"
#include "frontend/tensors/tensor_proto.h"

namespace opf {

// The folder's subfolders and .npz files and, for a model of one input, its .npy and .pb files,
// with the numbers in their names in order. The inputs of a single run are one sample.
std::vector<Path> ListSamples(const SourceModel& model, const Path& path);

std::vector<NamedTensor> ReadSample(const SourceModel& model, const Path& sample);

}  // namespace opf
