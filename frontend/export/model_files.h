// Writes a model, and its weights beside it where they need a second file.
#pragma once

#include <optional>
#include <vector>

#include "frontend/model/proto.h"
#include "frontend/model/source_model.h"

namespace opf {

struct WrittenFiles {
  int64_t bytes = 0;
  std::optional<Path> data_file;
};

// `data` has the values of each of the graph's initializers.
WrittenFiles WriteModelFiles(pb::ModelProto model, const std::vector<Tensor>& data,
                             const SourceModel& source, const Path& path);

}  // namespace opf
