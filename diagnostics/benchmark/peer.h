// Times ONNX Runtime by the command that the Python package names. In a process of its own, its
// CUDA libraries and its memory stay apart from ours. python/opfuse/peers has the other side.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "diagnostics/benchmark/clients.h"
#include "engine/plan_file/plan_file.h"

namespace opf {

struct PeerTimes {
  std::string runtime, version, provider;
  double startup_s = 0;
  std::vector<RequestTimes> measurements;
};

// Throws unless the peer that the options ask for can be timed on this model.
void CheckPeer(const PlanFile& request, const Options& options);

PeerTimes TimePeer(const SourceModel& model, const Options& options,
                   const std::vector<NamedTensor>& inputs);

}  // namespace opf
