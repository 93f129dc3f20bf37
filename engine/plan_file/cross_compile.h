// Compiling a plan's kernels for a GPU that is not there.
#pragma once

#include <memory>
#include <vector>

#include "engine/inputs/inputs.h"
#include "runtime/cache/artifacts.h"

namespace opf {

// Asks `artifacts` for what an untuned engine on `options.target` will, when it is made and first
// runs on `inputs`. Returns the number of kernels in that run.
int CrossCompile(const std::shared_ptr<const SourceModel>& model, Options options,
                 const std::vector<TensorView>& inputs, bool depends_on_data,
                 ArtifactStore& artifacts);

}  // namespace opf
