// The files that a request reads, which none of its outputs may replace.
#pragma once

#include <optional>
#include <vector>

#include "engine/options.h"

namespace opf {

// Those of the model, the protected ones, the samples and the expected outputs.
std::vector<Path> FilesRead(const SourceModel& model, const Options& options);

// Refuses an output that is one of them or of a second model's, under any spelling or link.
// `renewed` is one that may be replaced by its own name, as when a model is optimized in place.
void CheckOutputs(const std::vector<Path>& outputs, const SourceModel& model,
                  const Options& options, const std::optional<Path>& renewed = {});

}  // namespace opf
