#include "engine/plan_file/cross_compile.h"

#include "engine/engine.h"
#include "engine/plan_file/stored_plans.h"
#include "runtime/kernel_launcher.h"
#include "runtime/loop_edge.h"
#include "runtime/repack.h"

namespace opf {
namespace {

struct ImportedStage {
  Graph graph;
  bool takes_sizes = false;
};

// The CPU finds out which stages these inputs lead to.
std::vector<ImportedStage> ImportStages(const std::shared_ptr<const SourceModel>& model,
                                        Options options, const std::vector<TensorView>& inputs,
                                        bool depends_on_data) {
  std::vector<ImportedStage> stages;
  options.device = Options::Device::kCpu;
  options.after_pass = [&](std::string_view pass, const Graph& graph) {
    if (pass == "import") stages.push_back({graph.Copy()});
  };
  options.on_compiled = [&](const Compiled& /*compiled*/, const PassOptions& used) {
    stages.back().takes_sizes = used.takes_sizes;
  };
  // As when the plan is loaded, and then first run.
  Engine engine(model, std::move(options), depends_on_data ? std::vector<TensorView>() : inputs);
  if (depends_on_data) engine.OutputTypes(inputs, nullptr);
  return stages;
}

}  // namespace

int CrossCompile(const std::shared_ptr<const SourceModel>& model, Options options,
                 const std::vector<TensorView>& inputs, bool depends_on_data,
                 ArtifactStore& artifacts) {
  options.tune = false;
  const DeviceDescription target = DescribeTarget(options.target);
  KernelStore kernels(target.capability, options.progress, artifacts, /*has_gpu=*/false);
  int count = 0;
  for (ImportedStage& stage : ImportStages(model, options, inputs, depends_on_data)) {
    Options own = options;
    own.passes.takes_sizes = stage.takes_sizes;
    const Plan plan = Compile(std::move(stage.graph), own, target).plan;
    if (!depends_on_data) {
      StoredPlans(*model, options, target, artifacts)
          .Keep(ShapesKeyOf(MatchPorts(model->inputs(), inputs, "input")), /*is_tuned=*/false,
                plan);
    }
    kernels.Load(plan.first_kernels());
    if (depends_on_data) kernels.Load({&RepackKernel()});
    if (plan.has_loops()) kernels.Load({&LoopEdgeKernel()});
    for (const Launch* launch : plan.launches()) count += launch->kernels();
  }
  Buckets buckets(*model, options, target);
  const SizePlans ranges(*model, options, target, buckets, artifacts);
  kernels.Load(ranges.Kernels());
  return count;
}

}  // namespace opf
