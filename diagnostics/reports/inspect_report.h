// What a model is, as one JSON object.
#pragma once

#include <string>

#include "engine/options.h"
#include "frontend/outline/outline.h"

namespace opf {

std::string InspectReport(const ModelOutline& outline, const Options& options);
// Only `inputs` and `outputs`.
std::string PortsReport(const SourceModel& model);

}  // namespace opf
