#pragma once

#include <vector>

#include "frontend/model/source_model.h"

namespace opf {

// The files that a model was read from: its own and its data files, or the plan that held it.
inline std::vector<Path> FilesOf(const SourceModel& model) {
  std::vector<Path> files = model.data_files();
  if (model.path()) files.push_back(*model.path());
  return files;
}

}  // namespace opf
