#include "frontend/tensors/tensor_files.h"

#include <algorithm>
#include <list>
#include <ranges>

#include "absl/strings/str_join.h"
#include "frontend/tensors/npy.h"
#include "frontend/tensors/scalars.h"
#include "frontend/tensors/tensor_folder.h"
#include "support/error.h"
#include "support/nearest_name.h"
#include "support/pending_file.h"

namespace opf {
namespace {

// A model's inputs or its outputs.
struct PortSide {
  std::string_view role;
  std::vector<Port> ports;
  const std::vector<Port>& opposite;  // One folder or archive may hold both sides.

  static PortSide Inputs(const SourceModel& model) {
    // As in ONNX's test data, positions count the inputs that have no default first.
    std::vector<Port> ports = model.inputs();
    std::ranges::stable_partition(ports,
                                  [](const Port& port) { return !port.default_value.has_value(); });
    return {"input", std::move(ports), model.outputs()};
  }
  static PortSide Outputs(const SourceModel& model) {
    return {"output", model.outputs(), model.inputs()};
  }
};

template <class Named>
bool HasName(const std::vector<Named>& list, const std::string& name) {
  return std::ranges::count(list, name, &Named::name) > 0;
}

template <class Names>
std::string QuotedList(const Names& names) {
  if (names.empty()) return "none";
  return absl::StrJoin(names, ", ",
                       [](std::string* out, const std::string& name) { *out += Quoted(name); });
}

std::string PortNamesText(const std::vector<Port>& ports) {
  return QuotedList(std::views::transform(ports, &Port::name));
}

NamedTensor ReadNpyOrPb(const Path& path) {
  const bool is_npy = HasExtension(path, ".npy") || IsNpy(FileReader(path).Head());
  return is_npy ? NamedTensor{"", ReadNpy(path)} : ReadTensorFile(path);
}

// A name inside the file that the model has comes before `name`.
NamedTensor ReadForPort(const PortSide& side, const Path& path, const std::string& name) {
  try {
    NamedTensor tensor = ReadNpyOrPb(path);
    if (!HasName(side.ports, tensor.name)) tensor.name = name;
    return tensor;
  } catch (const Error& error) {
    if (name.empty()) throw;
    throw error.Within(side.role, " ", Quoted(name));
  }
}

// An input would be random, or an output unchecked, because its file's name has a typo.
void CheckForTypos(const PortSide& side, const std::vector<Path>& unused,
                   const std::vector<NamedTensor>& found) {
  std::vector<std::string> missing;
  for (const Port& port : side.ports) {
    if (!HasName(found, port.name)) missing.push_back(port.name);
  }
  for (const Path& file : unused) {
    const std::string stem = file.stem().string();
    const auto meant = spelling::NearestName(stem, missing);
    if (!meant || HasName(side.opposite, stem)) continue;
    throw InvalidInput(Quoted(file.string()), " matches no ", side.role, "; did you mean ",
                       Quoted(*meant + file.extension().string()), "?");
  }
}

std::vector<NamedTensor> ReadFolder(const PortSide& side, const Path& folder) {
  const auto& [role, ports, opposite] = side;
  const TensorFolder files = TensorFolder::List(folder, ports, role);
  std::vector<NamedTensor> tensors;
  for (const auto& [position, path] : files.by_position) {
    tensors.push_back(ReadForPort(side, path, position < ports.size() ? ports[position].name : ""));
    if (tensors.back().name.empty()) {
      throw InvalidInput(Quoted(path.string()), " matches none of the model's ", ports.size(), " ",
                         role, "s");
    }
  }
  for (const auto& [name, path] : files.by_name) {
    if (!HasName(tensors, name)) tensors.push_back({name, ReadForPort(side, path, name).tensor});
  }
  if (files.by_position.empty()) CheckForTypos(side, files.others, tensors);
  if (tensors.empty() && !ports.empty() && !ports[0].default_value.has_value()) {
    throw InvalidInput(Quoted(folder.string()), " holds no file such as ", role, "_0.pb or ",
                       Quoted(ports[0].name + ".npy"));
  }
  return tensors;
}

std::vector<NamedTensor> ReadArchive(const PortSide& side, const Path& path) {
  const NpzFile archive(path);
  std::vector<NamedTensor> tensors;
  for (const std::string& name : archive.names()) {
    // NumPy numbers the arrays that it is given without names.
    const size_t position = NumberAfter("arr", name).value_or(side.ports.size());
    if (HasName(side.ports, name)) {
      tensors.push_back({name, archive.Read(name)});
    } else if (position < side.ports.size()) {
      tensors.push_back({side.ports[position].name, archive.Read(name)});
    } else if (!HasName(side.opposite, name)) {
      throw InvalidInput(Quoted(path.string()), " holds ", Quoted(name), ", and the model's ",
                         side.role, "s are ", PortNamesText(side.ports));
    }
  }
  if (tensors.empty())
    throw InvalidInput(Quoted(path.string()), " holds none of the model's ", side.role, "s");
  return tensors;
}

std::vector<NamedTensor> ReadFolderOrArchive(const PortSide& side, const Path& path) {
  if (is_directory(path)) return ReadFolder(side, path);
  if (HasExtension(path, ".npz") || IsZipArchive(FileReader(path).Head()))
    return ReadArchive(side, path);
  throw InvalidInput(Quoted(path.string()), " is neither a folder nor an .npz file");
}

std::vector<Path> FilesAt(const PortSide& side, const Path& path) {
  std::vector<Path> files;
  const auto add = [&](const Path& file) {
    if (!is_regular_file(file)) return;
    files.push_back(file);
    if (const std::optional<Path> data = DataFileOfTensor(file)) files.push_back(*data);
  };
  add(path);
  if (!is_directory(path)) return files;
  const TensorFolder folder = TensorFolder::List(path, side.ports, side.role);
  std::ranges::for_each(std::views::values(folder.by_position), add);
  std::ranges::for_each(std::views::values(folder.by_name), add);
  return files;
}

Path NumberedFile(const Path& folder, std::string_view role, size_t number,
                  std::string_view format) {
  return folder / absl::StrCat(role, "_", number, ".", format);
}

void WriteFolder(const std::vector<NamedTensor>& tensors, const Path& folder, std::string_view role,
                 std::string_view format, const Readers& readers) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure) throw FileError("create", folder, failure.value());
  // Files are complete before any is committed, so that a full disk does not mix two runs' files.
  constexpr size_t kMostOpenFiles = 256;
  for (size_t next = 0; next < tensors.size();) {
    std::list<PendingFile> files;
    for (; next < tensors.size() && files.size() < kMostOpenFiles; ++next) {
      PendingFile& file = files.emplace_back(NumberedFile(folder, role, next, format), readers);
      if (format == "npy") {
        WriteNpy(tensors[next].tensor, file);
      } else {
        WriteTensorFile(tensors[next], file);
      }
      file.Finish();
    }
    const HeldSignals held;
    for (PendingFile& file : files) file.Commit();
  }
}

}  // namespace

Tensor ReadTensorByExtension(const Path& path, const std::string& name) {
  if (!HasExtension(path, ".npz")) return ReadNpyOrPb(path).tensor;
  const NpzFile archive(path);
  const std::vector<std::string> names = archive.names();
  if (names.size() == 1) return archive.Read(names[0]);
  if (std::ranges::count(names, name) > 0) return archive.Read(name);
  throw InvalidInput(Quoted(path.string()), " has no array ", Quoted(name), "; it has ",
                     QuotedList(names));
}

Tensor ReadInput(const SourceModel& model, const std::string& name, const std::string& text) {
  const auto port = std::ranges::find(model.inputs(), name, &Port::name);
  if (port == model.inputs().end()) {
    throw InvalidInput("the model has no input ", Quoted(name), "; it has ",
                       PortNamesText(model.inputs()));
  }
  try {
    return IsScalarText(text) ? ParseScalar(text, port->type) : ReadTensorByExtension(text, name);
  } catch (const Error& error) {
    throw error.Within("input ", Quoted(name));
  }
}

std::vector<NamedTensor> ReadInputFolder(const SourceModel& model, const Path& folder) {
  for (const Port& port : model.inputs()) {
    if (port.type.dtype != DType::kUnknown) continue;
    throw Unsupported("input ", Quoted(port.name),
                      " is a sequence, a map or an optional, which is not supported");
  }
  return ReadFolderOrArchive(PortSide::Inputs(model), folder);
}

std::vector<NamedTensor> ReadOutputFolder(const SourceModel& model, const Path& folder) {
  return ReadFolderOrArchive(PortSide::Outputs(model), folder);
}

std::vector<Path> InputFilesAt(const SourceModel& model, const Path& path) {
  return FilesAt(PortSide::Inputs(model), path);
}

std::vector<Path> OutputFilesAt(const SourceModel& model, const Path& path) {
  return FilesAt(PortSide::Outputs(model), path);
}

void WriteInputFolder(const std::vector<NamedTensor>& inputs, const Path& folder,
                      const Readers& readers) {
  WriteFolder(inputs, folder, "input", "pb", readers);
}

void WriteOutputFolder(const std::vector<NamedTensor>& outputs, const Path& folder,
                       std::string_view format, const Readers& readers) {
  if (format != "pb" && format != "npy")
    throw InvalidInput("the format ", Quoted(format), " is neither pb nor npy");
  WriteFolder(outputs, folder, "output", format, readers);
}

std::vector<Path> NumberedOutputFiles(size_t count, const Path& folder, std::string_view format) {
  std::vector<Path> files;
  files.reserve(count);
  for (size_t i = 0; i < count; ++i) files.push_back(NumberedFile(folder, "output", i, format));
  return files;
}

}  // namespace opf
