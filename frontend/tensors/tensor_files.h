// Inputs and outputs as files: .pb as in ONNX's test data, .npy or .npz.
#pragma once

#include <vector>

#include "frontend/model/source_model.h"
#include "frontend/tensors/tensor_proto.h"
#include "support/readers.h"

namespace opf {

// Of an .npz file, the array `name` or the only one.
Tensor ReadTensorByExtension(const Path& path, const std::string& name = "");
// `text` is the path of such a file, or the value of an input that has one element.
Tensor ReadInput(const SourceModel& model, const std::string& name, const std::string& text);

// From an .npz file, or from a folder of input_N or NAME, each .pb or .npy. A numbered tensor whose
// name the model lacks goes by position.
std::vector<NamedTensor> ReadInputFolder(const SourceModel& model, const Path& folder);
// The same for outputs.
std::vector<NamedTensor> ReadOutputFolder(const SourceModel& model, const Path& folder);

// The files that the functions above may read for `path`.
std::vector<Path> InputFilesAt(const SourceModel& model, const Path& path);
std::vector<Path> OutputFilesAt(const SourceModel& model, const Path& path);

// As input_N.pb.
void WriteInputFolder(const std::vector<NamedTensor>& inputs, const Path& folder,
                      const Readers& readers = {});
// As output_N.pb or output_N.npy; `format` is "pb" or "npy".
void WriteOutputFolder(const std::vector<NamedTensor>& outputs, const Path& folder,
                       std::string_view format, const Readers& readers = {});
// The files that it writes.
std::vector<Path> NumberedOutputFiles(size_t count, const Path& folder, std::string_view format);

}  // namespace opf
