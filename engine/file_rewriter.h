// Rewrites a model for a file: its main graph, and every body inside it.
#pragma once

#include <vector>

#include "frontend/import/importer.h"
#include "passes/pass.h"

namespace opf {

// Runs `passes` on each graph. The file does not grow for weights that several bodies read.
Imported RewriteForFile(const SourceModel& model, const Bindings& pinned,
                        const std::vector<Pass>& passes, PassContext& context);

}  // namespace opf
