// Plans for the sizes that `--dim NAME=LEAST:TYPICAL:MOST` announces, compiled before any run.
#pragma once

#include <map>
#include <string>

#include "compiler/backend.h"
#include "compiler/pipelines.h"

namespace opf {

// By ShapesKey. Each range is taken alone, with the others at their typical sizes: every size if
// that is quick, else some from all over it, whose kernels then serve those between. Their kernels
// are loaded. A model whose shapes depend on data gets none.
using RangePlans = std::map<std::string, Plan>;
RangePlans CompileForRanges(const SourceModel& model, const Options& options,
                            const Backend& backend);

std::string ShapesKey(const SourceModel& model, const Bindings& bindings);

}  // namespace opf
