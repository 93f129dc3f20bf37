// Which nodes the provider takes from ONNX Runtime.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/session/onnxruntime_cxx_api.h"
#include "session_settings.h"

namespace opfuse::provider {

using Group = std::vector<const OrtNode*>;
using OnDeclined = std::function<void(Ort::ConstNode node, const std::string& why)>;

// The nodes that opfuse runs, in groups from which no path leads out and back in.
std::vector<Group> Partition(Ort::ConstGraph graph, const SessionSettings& settings,
                             const OnDeclined& on_declined);

}  // namespace opfuse::provider
