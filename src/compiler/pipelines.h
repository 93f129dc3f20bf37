// The two pipelines: to an optimized file, and to a plan.
#pragma once

#include <vector>

#include "compiler/options.h"
#include "ir/onnx/exporter.h"
#include "ir/plan.h"

namespace opf {

struct Optimized {
  ExportSummary summary;
  std::vector<Remark> remarks;
};

Optimized Optimize(const SourceModel& model, const Options& options, const Path& path);

// Imports with every size bound. A size that stays free is an error.
Graph ImportBound(const SourceModel& model, const Bindings& bindings, const Oracle& oracle,
                  FloatTypes floats = FloatTypes::kAsWritten);

struct Compiled {
  Graph graph;  // Of fusions.
  Plan plan;
  std::vector<Remark> remarks;
};

Compiled Compile(Graph graph, const Options& options, const DeviceDescription& device);

// Compiles the kernels that loading and tuning the plan would, into the disk cache.
void Assemble(const Plan& plan, const DeviceDescription& device);

}  // namespace opf
