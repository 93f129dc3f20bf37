#include <algorithm>

#include "absl/strings/str_join.h"
#include "diagnostics/reports/buckets_report.h"
#include "diagnostics/reports/page.h"
#include "diagnostics/reports/plan_json.h"
#include "diagnostics/reports/reports.h"
#include "ir/graph/text.h"
#include "runtime/memory_plan.h"
#include "support/error.h"

namespace opf {
namespace {

// Also gives the IR after the pass that the options select.
Compiled CompileToExplain(Graph graph, Options options, const DeviceDescription& target,
                          std::string& ir) {
  const std::string& wanted = options.selection.ir_after;
  std::vector<std::string> passes;
  options.after_pass = [&](const std::string& pass, const Graph& after) {
    passes.push_back(pass);
    if (pass == wanted) ir = ToText(after);
  };
  Compiled compiled = Compile(std::move(graph), options, target);
  if (!wanted.empty() && ir.empty()) {
    throw InvalidInput(
        "ir-after: there is no pass ", Quoted(wanted),
        Suggestion(wanted, passes, "; choose one of " + absl::StrJoin(passes, ", ")));
  }
  return compiled;
}

std::string SourceOfKernel(const Plan& plan, int64_t number) {
  const std::vector<const Launch*> launches = plan.launches();
  if (number < 1 || number > std::ssize(launches)) {
    throw InvalidInput("kernel: there is no kernel ", number, "; the plan has ", launches.size(),
                       ", counted from 1");
  }
  const Call& call = launches[number - 1]->candidates.front();
  if (const auto* kernel = std::get_if<KernelCall>(&call)) return kernel->source;
  throw InvalidInput("kernel: ", number, " has no source, since it is a call of ", Describe(call));
}

Json SummaryJson(const SourceModel& model, const Json& report) {
  struct Sum {
    int64_t kernels = 0, bytes = 0;
    double flops = 0, us = 0;
  };
  Sum all;
  std::map<std::string, Sum> by_emitter;
  for (const Json& kernel : report["kernels"]) {
    const auto repeats = kernel.value<int64_t>("repeats", 1);
    for (Sum* sum : {&all, &by_emitter[kernel["emitter"]]}) {
      ++sum->kernels;
      sum->bytes += repeats * kernel["bytes"].get<int64_t>();
      sum->flops += static_cast<double>(repeats) * kernel["flops"].get<double>();
      sum->us += static_cast<double>(repeats) * kernel["predicted_us"].get<double>();
    }
  }
  Json emitters = Json::object();
  for (const auto& [emitter, sum] : by_emitter)
    emitters[emitter] = {{"kernels", sum.kernels}, {"share", all.us > 0 ? sum.us / all.us : 0}};
  return {{"nodes", model.nodes().size()},
          {"kernels", all.kernels},
          {"host_steps", report["host_steps"].size()},
          {"rewrites", report["rewrites"].size()},
          {"bytes", all.bytes},
          {"flops", all.flops},
          {"predicted_us", all.us},
          {"emitters", emitters}};
}

void KeepWhatTouches(const NodeNames& selected, const SourceModel& model, Json& report) {
  const auto is_selected = [&](const Json& name) {
    return selected.Includes({.name = name.get<std::string>()});
  };
  std::set<std::string> computed;
  for (const std::string key :
       {"kernels", "prepared", "host_steps", "loops", "rewrites", "fusions", "refused"}) {
    auto& entries = report[key].get_ref<Json::array_t&>();
    std::erase_if(entries, [&](const Json& entry) {
      return std::none_of(entry["nodes"].begin(), entry["nodes"].end(), is_selected);
    });
    for (const Json& entry : entries) {
      if (!entry.contains("rule")) computed.merge(entry["nodes"].get<std::set<std::string>>());
    }
  }
  report["in_no_kernel"] = Json::array();
  for (const auto& node : model.nodes()) {
    if (selected.Includes(*node) && !computed.contains(node->name))
      report["in_no_kernel"].push_back(node->name);
  }
}

}  // namespace

std::string ExplainReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs) {
  const Selection& selection = options.selection;
  CheckNodeNames(selection.nodes, model.nodes(), "node");
  Page page(model, options);
  const DeviceDescription target = ChooseTarget(options);
  std::string ir;
  const Compiled compiled =
      CompileToExplain(ImportFor(model, options, inputs), options, target, ir);
  if (options.assemble) Assemble(compiled.plan, target);
  const MemoryPlan memory = PlanMemory(compiled.plan, target.rates());
  Json json = {{"target", target.name},
               {"arena_bytes", memory.bytes},
               {"most_alive_bytes", memory.most_alive_bytes}};
  page.Write("explain", json, inputs, compiled.plan, compiled.remarks, target);
  json.update(StepsJson(compiled.plan, target, {.sources = options.with_source}));
  json.update(DecisionsJson(compiled.remarks));
  json.update(BucketsReport(model, options, target));
  json["summary"] = SummaryJson(model, json);
  if (!selection.nodes.patterns.empty()) KeepWhatTouches(selection.nodes, model, json);
  if (options.with_source) json["ir"] = ToText(compiled.graph);
  if (!selection.ir_after.empty()) json["ir_after"] = ir;
  if (selection.kernel) json["kernel_source"] = SourceOfKernel(compiled.plan, *selection.kernel);
  return Dump(json);
}

}  // namespace opf
