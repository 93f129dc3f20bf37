// What each command found, as one JSON object. docs/command-line.md lists the fields.
#pragma once

#include <string>
#include <vector>

#include "diagnostics/compare/compare.h"
#include "engine/engine.h"
#include "engine/optimize.h"
#include "engine/pipelines.h"
#include "runtime/cache/artifacts.h"

namespace opf {

std::string OptimizeReport(const SourceModel& model, const Optimized& optimized, const Path& path);
std::string ExplainReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs);
std::string CompareReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs);
std::string ProfileReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs,
                          const std::shared_ptr<ArtifactStore>& artifacts);
std::string DevicesReport();

}  // namespace opf
