#include <format>
#include <map>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

std::string ConversionText(const Json& conversion) {
  constexpr size_t kMostShown = 4;
  if (conversion.is_null()) return "";
  const Json& kept = conversion["kept_fp32"];
  const size_t samples = conversion["samples"];
  std::string text =
      Heading("Precision") +
      Wrapped(std::format("{} in {}, and {} kept in fp32", Counted(conversion["converted"], "node"),
                          conversion["precision"].get<std::string>(), kept.size()),
              2);
  text += samples > 0 ? Wrapped("Ranges were measured on " + Counted(samples, "sample"), 2)
                      : Styled(Wrapped("Ranges were not measured, so values may overflow or lose "
                                       "their digits. Give real inputs with --samples",
                                       2),
                               Style::kYellow);
  if (!conversion["clamped_masks"].empty())
    text += Wrapped("Masks clamped to its range: " + Listed(conversion["clamped_masks"]), 2);
  const auto cause = [](const Json& node) { return node["cause"]; };
  for (const Group& group : GroupedBy(EntriesOf(kept), cause)) {
    text += Wrapped(cause(*group[0]).get<std::string>() + ": " + Counted(group.size(), "node"), 2);
    for (size_t i = 0; i < std::min(group.size(), kMostShown); ++i) {
      const Json& node = *group[i];
      text +=
          Wrapped(node["node"].get<std::string>() + ": " + node["reason"].get<std::string>(), 4);
    }
    if (group.size() > kMostShown)
      text += Wrapped(std::format("and {} more, which --json lists", group.size() - kMostShown), 4);
  }
  return text;
}

std::string RuleCountsText(const Json& rewrites) {
  std::map<std::string, int> counts;
  for (const Json& rewrite : rewrites) ++counts[rewrite["rule"]];
  Json parts = Json::array();
  for (const auto& [rule, count] : counts)
    parts.push_back(count == 1 ? rule : std::format("{} x{}", rule, count));
  return parts.empty() ? "" : Heading("Rewrites") + Wrapped(Listed(parts), 2);
}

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
         RefusalsText(report["refused"], Repeats::kOnce) + ConversionText(report["conversion"]);
}

Json Optimize(const Request& request) {
  return Json::parse(LoadModel(request).Optimize(request.output, request.options).value());
}

}  // namespace

Command AddOptimizeCommand(CLI::App& app, Request& request) {
  CLI::App& optimize =
      AddRewritingCommand(app, request, "optimize", "Write an optimized, standard ONNX file",
                          "model.onnx -o fast.onnx");
  optimize.get_option("--precision")->description("Write a mixed-precision file: fp16 or bf16");
  AddOutputFlag(optimize, request, "OUT.onnx");
  Forward(optimize, request, "opset", "N", "Upgrade the file, so that newer operators can be used");
  Forward(optimize, request, "from", "TENSOR", "Make this tensor an input, and drop what gave it",
          Takes::kMany);
  Forward(optimize, request, "to", "TENSOR", "Keep only what gives this tensor", Takes::kMany);
  Forward(optimize, request, "samples", "DIR|FILE.npz",
          "Inputs on which --precision measures ranges");
  CLI::Option* functions =
      ForwardSwitch(optimize, request, "functions", "Write each fusion as a model-local function");
  ForwardSwitch(optimize, request, "inline", "Write no functions, which is the default")
      ->excludes(functions);
  return {&optimize, Optimize, OptimizeText};
}

}  // namespace opfuse::cli
