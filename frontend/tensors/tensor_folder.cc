#include "frontend/tensors/tensor_folder.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "support/error.h"

namespace opf {
namespace {

std::vector<Path> TensorFilesIn(const Path& folder) {
  std::vector<Path> files;
  std::error_code failure;
  for (const auto& entry : std::filesystem::directory_iterator(folder, failure)) {
    if (HasExtension(entry.path(), ".pb") || HasExtension(entry.path(), ".npy"))
      files.push_back(entry.path());
  }
  if (failure) throw FileError("read", folder, failure.value());
  std::ranges::sort(files);
  return files;
}

bool IsNamedAfterPort(const Path& file, const std::vector<Port>& ports) {
  return std::ranges::count(ports, file.stem().string(), &Port::name) > 0;
}

// Keras calls its inputs input_1 and input_2, and those are not the second and the third.
bool AreNumbersNames(const std::vector<Path>& files, const std::vector<Port>& ports,
                     std::string_view role) {
  bool has_first = false;
  std::optional<Path> misplaced;
  for (const Path& file : files) {
    const std::optional<size_t> position = NumberAfter(role, file.stem().string());
    if (!position) continue;
    if (!HasExtension(file, ".npy") || !IsNamedAfterPort(file, ports)) return false;
    has_first |= *position == 0;
    if (*position < ports.size() && ports[*position].name != file.stem()) misplaced = file;
  }
  // Outputs are numbered by position when we write them.
  if (has_first && misplaced && role == "input") {
    throw InvalidInput(Quoted(misplaced->string()),
                       " has the name of one input and the position of another; give each input "
                       "by its name, as in an .npz file");
  }
  return !has_first || role == "input";
}

}  // namespace

std::optional<size_t> NumberAfter(std::string_view prefix, std::string_view name) {
  size_t number = 0;
  if (!absl::ConsumePrefix(&name, absl::StrCat(prefix, "_")) || !absl::SimpleAtoi(name, &number))
    return std::nullopt;
  return number;
}

bool HasExtension(const Path& path, std::string_view extension) {
  return absl::EqualsIgnoreCase(path.extension().string(), extension);
}

TensorFolder TensorFolder::List(const Path& folder, const std::vector<Port>& ports,
                                std::string_view role) {
  const std::vector<Path> files = TensorFilesIn(folder);
  const bool are_numbers_names = AreNumbersNames(files, ports, role);
  const auto twice = [&](const absl::AlphaNum& which) {
    return InvalidInput(Quoted(folder.string()), " has two files for ", role, " ", which);
  };
  TensorFolder listed;
  for (const Path& file : files) {
    const std::string stem = file.stem().string();
    if (const auto position = NumberAfter(role, stem); position && !are_numbers_names) {
      if (!listed.by_position.emplace(*position, file).second) throw twice(*position);
    } else if (IsNamedAfterPort(file, ports)) {
      if (!listed.by_name.emplace(stem, file).second) throw twice(Quoted(stem));
    } else {
      listed.others.push_back(file);
    }
  }
  return listed;
}

}  // namespace opf
