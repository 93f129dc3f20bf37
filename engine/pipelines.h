// The pipeline from a model to a plan.
#pragma once

#include <vector>

#include "engine/options.h"
#include "ir/plan/plan.h"
#include "passes/fusion/fuser.h"

namespace opf {

// Imports with every size bound. A size that stays free is an error.
Graph ImportBound(const SourceModel& model, const Bindings& bindings, const Oracle& oracle,
                  FloatTypes floats = FloatTypes::kAsWritten);

struct Compiled {
  Graph graph;  // Of fusions.
  Plan plan;
  std::vector<Remark> remarks;
};

// What compilations under the same options can share.
struct CompileMemory {
  std::shared_ptr<KnownEstimates> estimates = std::make_shared<KnownEstimates>();
  std::shared_ptr<ByRegion<Launch>> launches = std::make_shared<ByRegion<Launch>>();
};

Compiled Compile(Graph graph, const Options& options, const DeviceDescription& device,
                 const CompileMemory& memory = {});

// Whether the options make matmuls of this graph round fp32 operands to fp16.
bool NarrowsToFp16(const Graph& graph, const Options& options);

// Compiles the kernels that loading and tuning the plan would, into the disk cache.
void Assemble(const Plan& plan, const DeviceDescription& device);

}  // namespace opf
