// What each command found, as one JSON object. docs/command-line.md lists the fields.
#pragma once

#include <string>
#include <vector>

#include "compiler/compare.h"
#include "compiler/engine.h"
#include "compiler/pipelines.h"

namespace opf {

std::string OptimizeReport(const SourceModel& model, const Optimized& optimized, const Path& path);
std::string ExplainReport(const Compiled& compiled, const DeviceDescription& target,
                          const Options& options);
std::string CompareReport(const Comparison& comparison);
std::string DevicesReport();
std::string EngineReport(const Engine& engine);
std::string TensorsReport(const std::vector<NamedTensor>& tensors);

}  // namespace opf
