// What each command found, as one JSON object. docs/command-line.md lists the fields.
#pragma once

#include <string>
#include <vector>

#include "diagnostics/compare/compare.h"
#include "engine/engine.h"
#include "engine/optimize.h"
#include "engine/pipelines.h"
#include "engine/plan_file/plan_file.h"
#include "runtime/cache/artifacts.h"

namespace opf {

std::string OptimizeReport(const Optimized& optimized, const Path& path);
std::string ExplainReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs);
std::string CompareReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs);
std::string ProfileReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs,
                          const std::shared_ptr<ArtifactStore>& artifacts);
// `load_s` is how long the model took to load, which is a part of its start-up time.
std::string BenchReport(const PlanFile& request, const std::vector<TensorView>& given,
                        double load_s);
std::string DevicesReport();

}  // namespace opf
