// The pipeline from a model to an optimized file.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "frontend/export/exporter.h"
#include "frontend/precision/conversion.h"

namespace opf {

struct Optimized {
  std::map<std::string, int> operators_before;  // Of the whole model, with its subgraphs.
  ExportSummary summary;
  std::vector<Remark> remarks;
  std::optional<ConversionSummary> conversion;
  int64_t samples = 0;  // On which the conversion measured ranges.
};

Optimized Optimize(const SourceModel& whole, const Options& options, const Path& path);

}  // namespace opf
