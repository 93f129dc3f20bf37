// The pipeline from a model to an optimized file.
#pragma once

#include <vector>

#include "engine/options.h"
#include "frontend/export/exporter.h"

namespace opf {

struct Optimized {
  ExportSummary summary;
  std::vector<Remark> remarks;
};

Optimized Optimize(const SourceModel& model, const Options& options, const Path& path);

}  // namespace opf
