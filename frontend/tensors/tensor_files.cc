#include "frontend/tensors/tensor_files.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "frontend/tensors/npy.h"
#include "support/error.h"

namespace opf {
namespace {

bool HasExtension(const Path& path, std::string_view extension) {
  return absl::EqualsIgnoreCase(path.extension().string(), extension);
}

NamedTensor Read(const Path& path) {
  return HasExtension(path, ".npy") ? NamedTensor{"", ReadNpy(path)} : ReadTensorFile(path);
}

// `role` is "input" or "output", here and below.
std::map<size_t, Path> NumberedFiles(const Path& folder, std::string_view role) {
  std::map<size_t, Path> files;
  std::error_code failure;
  for (const auto& entry : std::filesystem::directory_iterator(folder, failure)) {
    const std::string stem = entry.path().stem().string();
    std::string_view number = stem;
    size_t position = 0;
    if (!absl::ConsumePrefix(&number, absl::StrCat(role, "_")) ||
        !absl::SimpleAtoi(number, &position) ||
        (!HasExtension(entry.path(), ".pb") && !HasExtension(entry.path(), ".npy"))) {
      continue;
    }
    if (!files.emplace(position, entry.path()).second) {
      throw InvalidInput(Quoted(folder.string()), " has two files for ", role, " ", position);
    }
  }
  if (failure) throw InvalidInput("cannot read ", Quoted(folder.string()), ": ", failure.message());
  return files;
}

std::vector<NamedTensor> ReadFolder(const std::vector<Port>& ports, const Path& folder,
                                    std::string_view role) {
  const std::map<size_t, Path> files = NumberedFiles(folder, role);
  if (files.empty() && !ports.empty() && !ports[0].default_value.has_value()) {
    throw InvalidInput(Quoted(folder.string()), " holds no file such as ", role, "_0.pb");
  }
  std::vector<NamedTensor> tensors;
  for (const auto& [position, path] : files) {
    NamedTensor& tensor = tensors.emplace_back();
    try {
      tensor = Read(path);
    } catch (const Error& error) {
      if (position >= ports.size()) throw;
      throw error.Within(role, " ", Quoted(ports[position].name));
    }
    if (std::ranges::count(ports, tensor.name, &Port::name) > 0) continue;
    if (position >= ports.size()) {
      throw InvalidInput(Quoted(path.string()), " matches none of the model's ", ports.size(), " ",
                         role, "s");
    }
    tensor.name = ports[position].name;
  }
  return tensors;
}

void WriteFolder(const std::vector<NamedTensor>& tensors, const Path& folder, std::string_view role,
                 std::string_view format) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure)
    throw InvalidInput("cannot create ", Quoted(folder.string()), ": ", failure.message());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Path path = folder / absl::StrCat(role, "_", i, ".", format);
    if (format == "npy") {
      WriteNpy(tensors[i].tensor, path);
    } else {
      WriteTensorFile(tensors[i], path);
    }
  }
}

}  // namespace

Tensor ReadTensorByExtension(const Path& path) { return Read(path).tensor; }

std::vector<NamedTensor> ReadInputFolder(const SourceModel& model, const Path& folder) {
  // As in ONNX's test data, positions count the inputs that have no default first.
  std::vector<Port> ports = model.inputs();
  std::ranges::stable_partition(ports,
                                [](const Port& port) { return !port.default_value.has_value(); });
  const auto other =
      std::ranges::find(ports, DType::kUnknown, [](const Port& port) { return port.type.dtype; });
  if (other != ports.end()) {
    throw Unsupported("input ", Quoted(other->name),
                      " is a sequence, a map or an optional, which is not supported");
  }
  return ReadFolder(ports, folder, "input");
}

std::vector<NamedTensor> ReadOutputFolder(const SourceModel& model, const Path& folder) {
  return ReadFolder(model.outputs(), folder, "output");
}

void WriteInputFolder(const std::vector<NamedTensor>& inputs, const Path& folder) {
  WriteFolder(inputs, folder, "input", "pb");
}

void WriteOutputFolder(const std::vector<NamedTensor>& outputs, const Path& folder,
                       std::string_view format) {
  if (format != "pb" && format != "npy")
    throw InvalidInput("the format ", Quoted(format), " is neither pb nor npy");
  WriteFolder(outputs, folder, "output", format);
}

}  // namespace opf
