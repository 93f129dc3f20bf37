#include "diagnostics/reports/reports.h"

#include "absl/strings/str_cat.h"
#include "diagnostics/reports/plan_json.h"
#include "runtime/cuda/devices.h"

namespace opf {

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
               {"rewrites", RemarksJson(optimized.remarks, {Remark::Kind::kRewritten})},
               {"refused", RemarksJson(optimized.remarks, {Remark::Kind::kDeclined})}});
}

std::string DevicesReport() {
  Json devices = Json::array();
  for (const DeviceDescription& gpu : FindGpus().gpus) {
    devices.push_back({{"device", absl::StrCat("cuda:", devices.size())},
                       {"name", gpu.name},
                       {"capability", absl::StrCat(gpu.capability / 10, ".", gpu.capability % 10)},
                       {"multiprocessors", gpu.multiprocessors},
                       {"memory_bytes", gpu.memory_bytes},
                       {"cache_bytes", gpu.cache_bytes}});
    devices.back().update(CeilingsJson(gpu));
  }
  devices.push_back({{"device", "cpu"}, {"name", "the reference evaluator"}});
  Json json = {{"devices", devices}};
  if (!FindGpus().why_none.empty()) json["no_gpu"] = FindGpus().why_none;
  return Dump(json);
}

}  // namespace opf
