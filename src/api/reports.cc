#include "api/reports.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "api/json.h"
#include "ir/error.h"
#include "ir/text.h"
#include "runtime/devices.h"
#include "runtime/memory_plan.h"

namespace opf {
namespace {

Json RemarksOf(const std::vector<Remark>& remarks, std::initializer_list<Remark::Kind> kinds) {
  Json list = Json::array();
  for (const Remark& remark : remarks) {
    if (std::ranges::count(kinds, remark.kind) == 0) continue;
    Json& entry = list.emplace_back(Json{{"rule", remark.rule}, {"nodes", Names(remark.origins)}});
    if (!remark.reason.empty()) entry["reason"] = remark.reason;
  }
  return list;
}

Json LaunchJson(const Launch& launch, bool with_source) {
  Json json = {
      {"emitter", launch.emitter}, {"nodes", Names(launch.origins)}, {"operators", Json::array()}};
  for (const auto& origin : launch.origins) json["operators"].push_back(origin->op_type);
  if (const auto* kernel = std::get_if<KernelCall>(&launch.candidates.front())) {
    json["name"] = kernel->name;
    json["guards"] = Json::array();
    for (const Guard& guard : kernel->guards) json["guards"].push_back(ToString(guard));
    if (with_source) json["source"] = kernel->source;
  } else {
    json["name"] =
        std::holds_alternative<ConvCall>(launch.candidates.front()) ? "cudnn" : "cublaslt";
  }
  json["detail"] = Describe(launch.candidates.front());
  json["bytes"] = launch.cost.bytes;
  json["flops"] = launch.cost.flops;
  json["predicted_us"] = launch.cost.time_us;
  return json;
}

Json SideJson(const Comparison::Side& side) {
  return {{"time_us", side.time_us ? Json(*side.time_us) : Json()},
          {"kernels", side.kernels},
          {"host_steps", side.host_steps},
          {"bytes", side.bytes},
          {"flops", side.flops},
          {"error", side.error}};
}

}  // namespace

std::string OptimizeReport(const SourceModel& model, const Optimized& optimized, const Path& path) {
  std::map<std::string, int> before;
  for (const auto& node : model.nodes()) ++before[node->op_type];
  const ExportSummary& summary = optimized.summary;
  int nodes_after = 0;
  for (const auto& [op_type, count] : summary.operators) nodes_after += count;
  return Dump({{"output", path.string()},
               {"data_file", summary.data_file ? Json(summary.data_file->string()) : Json()},
               {"bytes", summary.bytes},
               {"before", {{"nodes", model.nodes().size()}, {"operators", before}}},
               {"after", {{"nodes", nodes_after}, {"operators", summary.operators}}},
               {"fusions", summary.functions},
               {"rewrites", RemarksOf(optimized.remarks, {Remark::Kind::kRewritten})},
               {"refused", RemarksOf(optimized.remarks, {Remark::Kind::kDeclined})}});
}

std::string ExplainReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs) {
  const DeviceDescription target = ChooseTarget(options);
  const Compiled compiled = Compile(ImportFor(model, options, inputs), options, target);
  if (options.assemble) Assemble(compiled.plan, target);
  const MemoryPlan memory = PlanMemory(compiled.plan);
  Json json = {
      {"target", target.name},
      {"arena_bytes", memory.bytes},
      {"most_alive_bytes", memory.most_alive_bytes},
      {"kernels", Json::array()},
      {"prepared", Json::array()},
      {"host_steps", Json::array()},
      {"rewrites", RemarksOf(compiled.remarks, {Remark::Kind::kRewritten})},
      {"refused", RemarksOf(compiled.remarks, {Remark::Kind::kDeclined, Remark::Kind::kRefused})}};
  for (const Launch* launch : compiled.plan.launches())
    json["kernels"].push_back(LaunchJson(*launch, options.with_source));
  for (const Launch& launch : compiled.plan.preparation)
    json["prepared"].push_back(LaunchJson(launch, options.with_source));
  for (const Step& step : compiled.plan.steps) {
    if (const auto* host = std::get_if<HostStep>(&step)) {
      json["host_steps"].push_back({{"name", host->name}, {"nodes", Names(host->origins)}});
    }
  }
  if (options.with_source) json["ir"] = ToText(compiled.graph);
  return Dump(json);
}

std::string ProfileReport(const SourceModel& /*model*/, const Options& /*options*/,
                          const std::vector<TensorView>& /*inputs*/) {
  throw Unsupported("profiling is not supported");
}

std::string CompareReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs) {
  const Comparison comparison = Compare(model, options, inputs);
  Json outputs = Json::array();
  for (const auto& [name, judged] : comparison.outputs) {
    outputs.push_back(
        {{"name", name},
         {"verdict", Name(judged.verdict)},
         {"reason", judged.reason},
         {"floor", judged.floor},
         {"unfused", {{"error", judged.unfused.error}, {"largest_error", judged.unfused.largest}}},
         {"fused", {{"error", judged.fused.error}, {"largest_error", judged.fused.largest}}},
         {"not_finite", judged.not_finite},
         {"near_discontinuity", judged.near_discontinuity}});
  }
  return Dump({{"device", comparison.device},
               {"precision", comparison.precision},
               {"passed", comparison.verdict == Verdict::kPassed},
               {"verdict", Name(comparison.verdict)},
               {"compile_s", comparison.compile_seconds},
               {"unfused", SideJson(comparison.unfused)},
               {"fused", SideJson(comparison.fused)},
               {"unfused_split_us",
                comparison.unfused_split_us ? Json(*comparison.unfused_split_us) : Json()},
               {"outputs", outputs}});
}

std::string DevicesReport() {
  Json devices = Json::array();
  for (const DeviceDescription& gpu : FindGpus().gpus) {
    devices.push_back({{"device", absl::StrCat("cuda:", devices.size())},
                       {"name", gpu.name},
                       {"capability", absl::StrCat(gpu.capability / 10, ".", gpu.capability % 10)},
                       {"multiprocessors", gpu.multiprocessors},
                       {"memory_bytes", gpu.memory_bytes},
                       {"memory_tb_per_s", gpu.bytes_per_us / 1e6}});
  }
  devices.push_back({{"device", "cpu"}, {"name", "the reference evaluator"}});
  Json json = {{"devices", devices}};
  if (FindGpus().gpus.empty()) json["no_gpu"] = FindGpus().why_none;
  return Dump(json);
}

}  // namespace opf
