#include "cli/tables.h"

#include <format>
#include <map>

namespace opfuse::cli {
namespace {

std::string RuleCountsText(const Json& rewrites) {
  std::map<std::string, int> counts;
  for (const Json& rewrite : rewrites) ++counts[rewrite["rule"]];
  Json parts = Json::array();
  for (const auto& [rule, count] : counts)
    parts.push_back(count == 1 ? rule : std::format("{} x{}", rule, count));
  return parts.empty() ? "" : Heading("Rewrites") + Wrapped(Listed(parts), 2);
}

}  // namespace

std::string OptimizeText(const Json& report) {
  const std::string output = report["output"];
  std::string text =
      std::format("Wrote {} ({}): {} became {}", output, Bytes(report["bytes"]),
                  Counted(report["before"]["nodes"], "node"), report["after"]["nodes"].get<int>());
  if (report["fusions"] != 0) text += ", with " + Counted(report["fusions"], "fused group");
  text = Wrapped(text, 0);
  if (!report["data_file"].is_null()) {
    const std::string data = report["data_file"];
    const std::string note = data == output + ".data"
                                 ? ""
                                 : ". Older data files are kept, as other models may name them";
    text += Wrapped("Its weights are in " + data + note, 0);
  }
  const std::map<std::string, int> before = report["before"]["operators"];
  std::map<std::string, int> after = report["after"]["operators"];
  for (const auto& [op_type, count] : before) after.try_emplace(op_type, 0);
  for (const auto& [op_type, count] : after) {
    const int old_count = before.contains(op_type) ? before.at(op_type) : 0;
    if (count != old_count)
      text += std::format("  {:<24} {:>5} -> {}\n", Elided(op_type, 64), old_count, count);
  }
  return text + RuleCountsText(report["rewrites"]) +
         RefusalsText(report["refused"], Repeats::kOnce);
}

std::string CompileText(const Json& report) {
  return Wrapped(std::format("Wrote {} ({}): {} for {}", report["output"].get<std::string>(),
                             Bytes(report["bytes"]), Counted(report["kernels"], "kernel"),
                             report["device"].get<std::string>()),
                 0);
}

std::string RunText(const Json& report) {
  std::string text;
  for (const Json& output : report["outputs"]) {
    std::string line = std::format("{}: {}{}", output["name"].get<std::string>(),
                                   output["dtype"].get<std::string>(), output["shape"].dump());
    for (const char* statistic : {"min", "max", "mean"}) {
      if (output[statistic].is_number())
        line += std::format("  {} {:.6g}", statistic, output[statistic].get<double>());
    }
    if (output["not_finite"] != 0)
      line += std::format("  not finite {}", output["not_finite"].get<int64_t>());
    text += Wrapped(line, 0);
  }
  return text;
}

std::string CeilingsText(const Json& ceilings) {
  const Json& rates = ceilings["tflop_per_s"];
  return std::format("{:.2f} TB/s; {:.0f} TFLOP/s in fp16, {:.0f} in tf32 and {:.0f} in fp32",
                     ceilings["memory_tb_per_s"].get<double>(), rates["fp16"].get<double>(),
                     rates["tf32"].get<double>(), rates["fp32"].get<double>());
}

std::string DevicesText(const Json& report) {
  constexpr size_t kIndent = 9;
  std::string text;
  for (const Json& device : report["devices"]) {
    std::string line = device["name"];
    if (device.contains("capability")) {
      line +=
          std::format(", capability {}, {} SMs, {}, {} of L2",
                      device["capability"].get<std::string>(), device["multiprocessors"].get<int>(),
                      Bytes(device["memory_bytes"]), Bytes(device["cache_bytes"]));
    }
    text += Wrapped(line, kIndent, device["device"].get<std::string>());
    if (device.contains("capability"))
      text += Wrapped("ceilings: " + CeilingsText(device), kIndent);
  }
  return report.contains("no_gpu")
             ? text + Wrapped("No GPU: " + report["no_gpu"].get<std::string>(), 0)
             : text;
}

}  // namespace opfuse::cli
