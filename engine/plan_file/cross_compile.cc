#include "engine/plan_file/cross_compile.h"

#include "engine/engine.h"
#include "engine/plan_file/stored_plans.h"
#include "runtime/kernel_launcher.h"
#include "runtime/repack.h"

namespace opf {
namespace {

// The graph of each stage, as imported. The CPU finds out which stages these inputs lead to.
std::vector<Graph> ImportStages(const std::shared_ptr<const SourceModel>& model, Options options,
                                const std::vector<TensorView>& inputs, bool depends_on_data) {
  std::vector<Graph> stages;
  options.device = Options::Device::kCpu;
  options.after_pass = [&](std::string_view pass, const Graph& graph) {
    if (pass == "import") stages.push_back(graph.Copy());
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
  for (Graph& stage : ImportStages(model, options, inputs, depends_on_data)) {
    const Plan plan = Compile(std::move(stage), options, target).plan;
    if (!depends_on_data) {
      StoredPlans(*model, options, target, artifacts)
          .Keep(ShapesKeyOf(MatchPorts(model->inputs(), inputs, "input")), /*is_tuned=*/false,
                plan);
    }
    kernels.Load(plan.first_kernels());
    if (depends_on_data || plan.has_loops()) kernels.Load({&RepackKernel()});
    for (const Launch* launch : plan.launches()) count += launch->kernels();
  }
  Buckets buckets(*model, options, target);
  const SizePlans ranges(*model, options, target, buckets, artifacts);
  kernels.Load(ranges.Kernels());
  return count;
}

}  // namespace opf
