// The two pipelines: to an optimized file, and to a plan.
#pragma once

#include <functional>
#include <string>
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

// Imports with every size bound. An input that turns out to decide a shape is read through
// `read_input` and added to `bindings`. A size that stays free is an error.
using InputReader = std::function<Tensor(const std::string& name)>;
Graph ImportBound(const SourceModel& model, Bindings& bindings, const InputReader& read_input,
                  FloatTypes floats = FloatTypes::kAsWritten);

struct Compiled {
  Graph graph;  // Of fusions.
  Plan plan;
  std::vector<Remark> remarks;
};

Compiled Compile(Graph graph, const Options& options, const DeviceDescription& device);

}  // namespace opf
