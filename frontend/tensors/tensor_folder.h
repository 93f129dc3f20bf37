// Which files of a folder hold a model's inputs or outputs.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/model/source_model.h"

namespace opf {

// Of the extensions .pb and .npy.
struct TensorFolder {
  std::map<size_t, Path> by_position;   // Such as input_0.pb.
  std::map<std::string, Path> by_name;  // Such as pixels.npy.
  std::vector<Path> others;

  // `role` is "input" or "output".
  static TensorFolder List(const Path& folder, const std::vector<Port>& ports,
                           std::string_view role);
};

// The N of PREFIX_N.
std::optional<size_t> NumberAfter(std::string_view prefix, std::string_view name);
bool HasExtension(const Path& path, std::string_view extension);

}  // namespace opf
