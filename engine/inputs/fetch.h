// Inner tensors as outputs.
#pragma once

#include <memory>

#include "frontend/model/source_model.h"
#include "passes/switches.h"

namespace opf {

// The model with these tensors after its own outputs, in the order of the patterns, and for one
// pattern in the order of the graph. A pattern that matches nothing is an error.
std::shared_ptr<const SourceModel> WithFetched(std::shared_ptr<const SourceModel> model,
                                               const NodeNames& fetched);

}  // namespace opf
