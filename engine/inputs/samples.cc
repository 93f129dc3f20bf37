#include "engine/inputs/samples.h"

#include <algorithm>
#include <cstring>

#include "frontend/tensors/tensor_files.h"
#include "frontend/tensors/tensor_folder.h"
#include "support/error.h"

namespace opf {
namespace {

// Null if the model needs several inputs, or none.
const Port* OnlyNeededInput(const SourceModel& model) {
  const auto is_needed = [](const Port& port) { return !port.default_value.has_value(); };
  if (std::ranges::count_if(model.inputs(), is_needed) != 1) return nullptr;
  return &*std::ranges::find_if(model.inputs(), is_needed);
}

bool IsTensorFile(const Path& path) {
  return (HasExtension(path, ".npy") || HasExtension(path, ".pb")) && !is_directory(path);
}

// As ONNX's test data has beside the inputs.
bool HoldsOutput(const SourceModel& model, const Path& file) {
  const std::string stem = file.stem().string();
  return NumberAfter("output", stem) || std::ranges::count(model.outputs(), stem, &Port::name) > 0;
}

}  // namespace

std::vector<Path> ListSamples(const SourceModel& model, const Path& path) {
  if (is_regular_file(path)) return {path};
  const bool has_one_input = OnlyNeededInput(model) != nullptr;
  std::vector<Path> samples;
  bool has_loose_inputs = false;
  std::error_code failure;
  for (const auto& listed : std::filesystem::directory_iterator(path, failure)) {
    const Path& entry = listed.path();
    if (entry.filename().string().starts_with('.')) continue;
    const bool is_input = IsTensorFile(entry) && !HoldsOutput(model, entry);
    has_loose_inputs |= is_input;
    if (is_directory(entry) || HasExtension(entry, ".npz") || (is_input && has_one_input))
      samples.push_back(entry);
  }
  if (failure) throw FileError("read", path, failure.value());
  if (samples.empty() && has_loose_inputs) return {path};
  if (samples.empty()) {
    throw InvalidInput(Quoted(path.string()), " holds no samples; each is a folder of inputs",
                       has_one_input ? ", an .npz, an .npy or a .pb file" : " or an .npz file");
  }
  std::ranges::sort(
      samples, [](const Path& a, const Path& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return samples;
}

std::vector<NamedTensor> ReadSample(const SourceModel& model, const Path& sample) {
  const Port* input = OnlyNeededInput(model);
  if (input != nullptr && IsTensorFile(sample))
    return {{input->name, ReadTensorByExtension(sample)}};
  return ReadInputFolder(model, sample);
}

}  // namespace opf
