// Records why the launches that the fuser has left are not one.
#pragma once

#include <functional>

#include "passes/fusion/clusters.h"
#include "passes/pass.h"

namespace opf {

using ExplainRefusal = std::function<Refusal(const Cluster& producer, const Cluster& consumer)>;

// One remark for each pair of neighbours, which names the two ONNX nodes where they meet.
void RecordRefusals(Clusters& clusters, const ExplainRefusal& explain, PassContext& context);

}  // namespace opf
