#include "engine/pipelines.h"

#include <algorithm>

#include "codegen/emitters.h"
#include "codegen/legalize.h"
#include "codegen/plan_builder.h"
#include "codegen/quantized/quantized.h"
#include "codegen/recurrent/lowering.h"
#include "engine/tuning/candidate_budget.h"
#include "frontend/import/runnable.h"
#include "passes/layout/placed_concats.h"
#include "passes/layout/placed_slices.h"
#include "passes/layout/stacked_branches.h"
#include "passes/rewrite/lower.h"
#include "passes/rewrite/simplify.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/libraries/cudnn.h"
#include "support/error.h"
#include "support/parallel.h"

namespace opf {
namespace {

bool Convolves(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    return IsConv(node.op) || (node.inner_graph() != nullptr && Convolves(*node.inner_graph()));
  });
}

void CompileLoopBodies(const std::vector<Pass>& passes, Graph& graph, PassContext& context) {
  for (Node& node : graph.nodes()) {
    if (node.op != Op::kLoop || node.role == Role::kRecurrence) continue;
    Graph body = node.loop().body->Copy();
    // A pass drops those of its own remarks that no longer stand.
    std::vector<Remark> remarks = std::exchange(context.remarks, {});
    RunPasses(passes, body, context, {});
    CompileLoopBodies(passes, body, context);
    context.remarks.insert(context.remarks.begin(), remarks.begin(), remarks.end());
    std::get<attr::Loop>(node.attributes).body = std::make_shared<Graph>(std::move(body));
  }
}

}  // namespace

Graph ImportBound(const SourceModel& model, const Bindings& bindings, const Oracle& oracle,
                  FloatTypes floats) {
  ExpectStaticInputs(model, bindings);
  return Import(model, bindings, floats, oracle).graph;
}

Compiled Compile(Graph graph, const Options& options, const DeviceDescription& device,
                 const CompileMemory& memory) {
  PassContext context{options.passes};
  context.options.tunes = options.tune;
  context.options.shares_weights =
      options.passes.takes_sizes || !options.ranges.empty() || !options.state.empty();
  context.options.checks_fp16_range = NarrowsToFp16(graph, options);
  context.options.device = device;
  if (!device.cudnn_version && Convolves(graph))
    context.options.device.cudnn_version = Cudnn::Version();
  std::vector<Pass> passes = {LowerPass(), RecurrencesPass(),
                              options.passes.fuse ? SimplifyPass() : FoldPass()};
  if (options.passes.fuse) {
    passes.insert(passes.begin() + 2, QuantizedLayersPass());
    passes.insert(passes.begin(), {UserRulesPass(), MergeLayersPass()});
    passes.push_back(StackBranchesPass());
    passes.insert(passes.end(), options.extra_passes.begin(), options.extra_passes.end());
  }
  passes.insert(passes.end(),
                {TileConvolutionsPass(), LegalizePass(), FusePass(AllEmitters(), memory.estimates),
                 PlaceConcatsPass(AllEmitters()), PlaceSlicesPass()});
  if (options.after_pass) options.after_pass("import", graph);
  RunPasses(passes, graph, context, options.after_pass);
  CompileLoopBodies(passes, graph, context);
  // An unfused plan is offered few of the rules.
  if (options.passes.fuse) CheckRuleNames(options.passes.switches, context.offered_rules);
  Plan plan = BuildPlan(graph, context.options, *memory.launches);
  DropLongShots(plan);
  Compiled compiled{std::move(graph), std::move(plan), std::move(context.remarks)};
  if (options.on_compiled) options.on_compiled(compiled, context.options);
  return compiled;
}

bool NarrowsToFp16(const Graph& graph, const Options& options) {
  return options.passes.precision == Precision::kFp16 &&
         std::ranges::any_of(graph.nodes(), [&](const Node& node) {
           if (node.inner_graph() != nullptr) return NarrowsToFp16(*node.inner_graph(), options);
           return Info(node.op).kind == OpKind::kContraction &&
                  node.operands[0]->dtype() == DType::kF32;
         });
}

void Assemble(const Plan& plan, const DeviceDescription& device) {
  std::vector<const Launch*> launches = plan.launches();
  for (const Launch& launch : plan.preparation) launches.push_back(&launch);
  std::set<std::string> distinct;
  for (const Launch* launch : launches) {
    if (!std::holds_alternative<KernelCall>(launch->candidates.front())) continue;
    for (const Call& call : launch->candidates) distinct.insert(std::get<KernelCall>(call).source);
  }
  const std::vector<std::string> sources(distinct.begin(), distinct.end());
  ParallelFor(std::ssize(sources),
              [&](int64_t i) { CompileKernel(sources[i], device.capability); });
}

}  // namespace opf
