// What each command found, as one JSON object. docs/command-line.md lists the fields.
#pragma once

#include <string>
#include <vector>

#include "compiler/compare.h"
#include "compiler/engine.h"
#include "compiler/optimize.h"
#include "compiler/pipelines.h"
#include "runtime/artifacts.h"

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
