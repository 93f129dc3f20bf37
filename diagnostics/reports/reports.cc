#include "diagnostics/reports/reports.h"

#include "absl/strings/str_cat.h"
#include "diagnostics/reports/plan_json.h"
#include "runtime/cuda/devices.h"

namespace opf {
namespace {

Json NodeCountsJson(const std::map<std::string, int>& operators) {
  int nodes = 0;
  for (const auto& [op_type, count] : operators) nodes += count;
  return {{"nodes", nodes}, {"operators", operators}};
}

Json ConversionJson(const Optimized& optimized) {
  if (!optimized.conversion) return {};
  const ConversionSummary& conversion = *optimized.conversion;
  Json kept = Json::array();
  for (const Fp32Node& node : conversion.kept) {
    kept.push_back({{"node", node.name},
                    {"operator", node.op_type},
                    {"cause", Name(node.cause)},
                    {"reason", node.reason}});
  }
  return {{"precision", conversion.dtype == DType::kF16 ? "fp16" : "bf16"},
          {"samples", optimized.samples},
          {"converted", conversion.converted},
          {"kept_fp32", kept},
          {"clamped_masks", conversion.clamped_masks}};
}

}  // namespace

std::string OptimizeReport(const Optimized& optimized, const Path& path) {
  const ExportSummary& summary = optimized.summary;
  return Dump({{"output", path.string()},
               {"data_file", summary.data_file ? Json(summary.data_file->string()) : Json()},
               {"bytes", summary.bytes},
               {"before", NodeCountsJson(optimized.operators_before)},
               {"after", NodeCountsJson(summary.operators)},
               {"fusions", summary.functions},
               {"conversion", ConversionJson(optimized)},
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
