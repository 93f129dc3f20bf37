// What an engine and a list of tensors say of themselves, as one JSON object.
#pragma once

#include <string>
#include <vector>

#include "engine/plan_file/plans.h"

namespace opf {

std::string EngineReport(const LoadedEngine& engine);
std::string TensorsReport(const std::vector<NamedTensor>& tensors);

}  // namespace opf
