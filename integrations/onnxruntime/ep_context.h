// EPContext nodes, each of which stands for a subgraph and holds or names its plan.
#pragma once

#include "session_settings.h"

namespace opfuse::provider {

// Whether it is an EPContext node that opfuse wrote.
bool HoldsPlan(Ort::ConstNode node);

Model ReadPlan(Ort::ConstNode node, Ort::ConstGraph graph, const SessionSettings& settings);

struct WrittenPlan {
  Ort::Node node;  // To take the place of the fused one.
  Model plan;
};

// The plan goes into the node, or into a new file beside the EPContext model.
WrittenPlan WritePlan(const Model& model, Ort::ConstNode fused, Ort::ConstGraph graph,
                      const SessionSettings& settings);

}  // namespace opfuse::provider
