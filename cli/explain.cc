#include <algorithm>
#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

constexpr size_t kUnderKernel = 14;
constexpr size_t kUnderCount = 10;

std::string KernelsText(const Json& kernels, Repeats repeats) {
  if (kernels.empty()) return {};
  std::string text = Styled(std::format("{:>5} {:>6}  {:<9} {:>9} {:>11}  {}\n", "#", "count",
                                        "emitter", "bytes", "predicted", "name"),
                            Style::kDim);
  for (const Group& group : KernelGroups(kernels, repeats)) {
    const Json& kernel = *group[0];
    text += std::format("{:>5} {:>5}x  {:<9} {:>9} {:>11}  {}\n", kernel["number"].get<int>(),
                        group.size(), kernel["emitter"].get<std::string>(), Bytes(kernel["bytes"]),
                        Time(kernel["predicted_us"]),
                        Styled(Elided(kernel["name"].get<std::string>(), 52), Style::kBold));
    text += Wrapped(kernel["detail"].get<std::string>(), kUnderKernel);
    if (const Json& nodes = kernel["nodes"]; !nodes.empty()) {
      const std::string from = "from ";
      const size_t room = kLineWidth - kUnderKernel - from.size();
      text += Wrapped(from + (repeats == Repeats::kAll ? Listed(nodes) : NodesInALine(nodes, room)),
                      kUnderKernel);
    }
    if (kernel.contains("source")) text += "\n" + kernel["source"].get<std::string>() + "\n";
  }
  return text;
}

std::string PreparedText(const Json& prepared, Repeats repeats) {
  if (prepared.empty()) return {};
  const auto has_source = [](const Json& kernel) { return kernel.contains("source"); };
  const bool is_listed = repeats == Repeats::kAll || std::ranges::any_of(prepared, has_source);
  return Heading("Run once, on the weights") +
         (is_listed ? KernelsText(prepared, repeats)
                    : Wrapped(Counted(prepared.size(), "kernel") + ", which --all lists", 2));
}

std::string LoopsText(const Json& loops) {
  std::string text = loops.empty() ? "" : Heading("Loops");
  for (const Json& loop : loops) {
    const std::string trips =
        loop["trips"].is_null() ? "until its condition fails" : loop["trips"].dump() + " times";
    text += Wrapped(std::format("{} runs kernels {} to {} {}", Listed(loop["nodes"]),
                                loop["first_kernel"].dump(), loop["last_kernel"].dump(), trips),
                    2);
  }
  return text;
}

std::string RewritesByRuleText(const Json& rewrites) {
  std::string text = rewrites.empty() ? "" : Heading("Rewrites");
  for (const Group& group :
       GroupedBy(EntriesOf(rewrites), [](const Json& one) { return one["rule"]; }))
    text += Wrapped((*group[0])["rule"].get<std::string>(), 2) +
            InstancesText(group, Repeats::kOnce, /*most=*/1);
  return text;
}

std::string NumberedDecisionsText(const Json& report) {
  Group steps = EntriesOf(report["rewrites"]);
  std::ranges::copy(EntriesOf(report["fusions"]), std::back_inserter(steps));
  std::ranges::stable_sort(steps, {}, [](const Json* step) { return step->value("decision", 0); });
  std::string text =
      steps.empty() ? "" : Heading("Rewrites and fusions, as --stop-after counts them");
  for (const Json* step : steps) {
    const std::string number = step->contains("decision") ? (*step)["decision"].dump() : "-";
    text +=
        Wrapped(std::format("{}: {}", (*step)["rule"].get<std::string>(), Listed((*step)["nodes"])),
                kUnderCount, std::format("{:>8}", number));
  }
  return text;
}

std::string PlanSummaryText(const Json& report) {
  const Json& summary = report["summary"];
  std::string text =
      Wrapped(std::format("{} on {}, predicted to take {}", Counted(summary["kernels"], "kernel"),
                          report["target"].get<std::string>(), Time(summary["predicted_us"])),
              0);
  text += Wrapped(
      std::format("From {}, with {}. A run moves {}, does {} and keeps {} of intermediate values.",
                  Counted(summary["nodes"], "node"), Counted(summary["rewrites"], "rewrite"),
                  Bytes(summary["bytes"]), Scaled(summary["flops"], "FLOP"),
                  Bytes(report["arena_bytes"])),
      0);
  Json shares = Json::array();
  for (const auto& [emitter, part] : summary["emitters"].items()) {
    shares.push_back(std::format("{} {:.0f}% in {}", emitter, 100 * part["share"].get<double>(),
                                 Counted(part["kernels"], "kernel")));
  }
  return shares.empty() ? text : text + Wrapped("By emitter: " + Listed(shares), 0);
}

std::string CostliestText(const Json& report) {
  constexpr size_t kMostRows = 8;
  std::vector<Group> groups = KernelGroups(report["kernels"], Repeats::kOnce);
  if (groups.size() < 2) return {};
  std::ranges::stable_sort(groups, {},
                           [](const Group& group) { return -SumOver(group, "predicted_us"); });
  groups.resize(std::min(groups.size(), kMostRows));
  std::string text =
      Heading("Costliest") + Styled(std::format("{:>7} {:>11} {:>6} {:>5}  {}\n", "share",
                                                "together", "count", "#", "layer"),
                                    Style::kDim);
  for (const Group& group : groups) {
    const double us = SumOver(group, "predicted_us");
    const std::string numbers =
        std::format("{:>6.1f}% {:>11} {:>5}x {:>5}  ",
                    100 * us / report["summary"]["predicted_us"].get<double>(), Time(us),
                    group.size(), (*group[0])["number"].get<int>());
    Json layers = Json::array();
    for (const Group& alike : GroupedBy(group, [](const Json& kernel) { return kernel["layer"]; }))
      layers.push_back((*alike[0])["layer"]);
    text += numbers + Printable(NodesInALine(layers, kLineWidth - numbers.size())) + "\n";
  }
  return text;
}

std::string BucketsText(const Json& report, Repeats repeats) {
  constexpr size_t kMostRows = 12;
  if (report["ranges"].empty()) return {};
  std::string text = Heading("Ranges");
  for (const auto& [name, range] : report["ranges"].items()) {
    text += std::format("  {}: {} to {}, tuned for {}\n", Printable(name), range[0].dump(),
                        range[2].dump(), range[1].dump());
  }
  const Json& buckets = report["buckets"];
  if (buckets.empty()) return text + "  Each shape has a plan of its own.\n";
  text += Heading("Buckets: one plan for all these sizes, where the guards hold");
  const size_t shown =
      repeats == Repeats::kAll ? buckets.size() : std::min(buckets.size(), kMostRows);
  for (size_t i = 0; i < shown; ++i) {
    const Json& guards = buckets[i]["guards"];
    text += Wrapped(
        buckets[i]["sizes"].get<std::string>() + (guards.empty() ? "" : ", if " + Listed(guards)),
        2);
  }
  return shown == buckets.size() ? text
                                 : text + std::format("  and {} more\n", buckets.size() - shown);
}

std::string ExplainText(const Json& report, Repeats repeats) {
  if (report.contains("ir_after") || report.contains("kernel_source"))
    return report.value("ir_after", "") + report.value("kernel_source", "");
  const bool is_of_some_nodes = report.contains("in_no_kernel");
  if (is_of_some_nodes) repeats = Repeats::kAll;
  std::string text = PlanSummaryText(report) + (is_of_some_nodes ? "" : CostliestText(report));
  if (!report["kernels"].empty())
    text += Heading("Kernels") + KernelsText(report["kernels"], repeats);
  text += PreparedText(report["prepared"], repeats);
  text += LoopsText(report["loops"]);
  if (!is_of_some_nodes) text += BucketsText(report, repeats);
  if (!report.value("in_no_kernel", Json::array()).empty()) {
    text += Heading("In no kernel: constant, rewritten away, or a view that costs nothing") +
            Wrapped(Listed(report["in_no_kernel"]), 2);
  }
  text += repeats == Repeats::kOnce ? RewritesByRuleText(report["rewrites"])
                                    : NumberedDecisionsText(report);
  text += RefusalsText(report["refused"], repeats);
  return report.contains("ir") ? text + "\n" + report["ir"].get<std::string>() : text;
}

Json Explain(const Request& request) {
  const Model model = LoadModel(request);
  return Json::parse(model.Explain(request.options, ReadInputs(model, request).views()).value());
}

}  // namespace

Command AddExplainCommand(CLI::App& app, Request& request) {
  CLI::App& explain = AddCompilingCommand(app, request, "explain",
                                          "List the kernels, and why the rest did not fuse",
                                          "model.onnx --target h100 --dim batch=8");
  AddTargetFlag(explain, request);
  ForwardSwitch(explain, request, "no-fuse", "Explain the unfused plan");
  AddAllFlag(explain, request, "List repeated layers too, and number each decision");
  Forward(explain, request, "node", "NODE", "Show only what touches this node", Takes::kMany);
  Forward(explain, request, "kernel", "N", "Print only the source of this kernel");
  Forward(explain, request, "ir-after", "PASS",
          "Print only the IR after this pass, such as simplify");
  ForwardSwitch(explain, request, "source", "Print each kernel's source, and the fused IR");
  ForwardSwitch(explain, request, "assemble", "Compile every candidate kernel into the cache");
  AddReportFlag(explain, request);
  return {&explain, Explain,
          [&request](const Json& report) { return ExplainText(report, request.repeats); }};
}

}  // namespace opfuse::cli
