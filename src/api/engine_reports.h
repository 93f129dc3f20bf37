// What an engine and a list of tensors say of themselves, as one JSON object.
#pragma once

#include <string>
#include <vector>

#include "compiler/engine.h"

namespace opf {

std::string EngineReport(const Engine& engine);
std::string TensorsReport(const std::vector<NamedTensor>& tensors);

}  // namespace opf
