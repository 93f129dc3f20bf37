#include <algorithm>
#include <format>

#include "cli/tables.h"

namespace opfuse::cli {
namespace {

constexpr size_t kUnderKernel = 14;
constexpr size_t kUnderCount = 10;

std::string CountLead(size_t count) { return count == 1 ? "" : std::format("{:>7}x", count); }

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
    if (!kernel["nodes"].empty()) text += Wrapped("from " + Listed(kernel["nodes"]), kUnderKernel);
    if (kernel.contains("source")) text += "\n" + kernel["source"].get<std::string>() + "\n";
  }
  return text;
}

std::string HostStepsText(const Json& steps) {
  std::string text = steps.empty() ? "" : Heading("Run on the host");
  for (const Json& step : steps) text += Wrapped(Listed(step["nodes"]), 2);
  return text;
}

// One line for those on equal operators, with the nodes of the first.
std::string InstancesText(const Group& remarks, Repeats repeats) {
  const auto key = [&](const Json& remark) {
    return remark[repeats == Repeats::kOnce ? "operators" : "nodes"];
  };
  std::string text;
  for (const Group& alike : GroupedBy(remarks, key))
    text += Wrapped(Listed((*alike[0])["nodes"]), kUnderCount, CountLead(alike.size()));
  return text;
}

std::string RewritesByRuleText(const Json& rewrites) {
  std::string text = rewrites.empty() ? "" : Heading("Rewrites");
  for (const Group& group :
       GroupedBy(EntriesOf(rewrites), [](const Json& one) { return one["rule"]; }))
    text +=
        Wrapped((*group[0])["rule"].get<std::string>(), 2) + InstancesText(group, Repeats::kOnce);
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
  double us = 0;
  for (const Json& kernel : report["kernels"]) us += kernel["predicted_us"].get<double>();
  return Wrapped(
      std::format("{} on {}, predicted to take {}", Counted(report["kernels"].size(), "kernel"),
                  report["target"].get<std::string>(), Time(us)),
      0);
}

}  // namespace

std::vector<Group> KernelGroups(const Json& kernels, Repeats repeats) {
  return GroupedBy(EntriesOf(kernels), [&](const Json& kernel) {
    return kernel[repeats == Repeats::kOnce ? "like" : "number"];
  });
}

std::string RefusalsText(const Json& refusals, Repeats repeats) {
  const auto cause = [](const Json& refusal) {
    return Json::array({refusal["rule"], refusal["reason"], refusal.value("advice", "")});
  };
  std::string text = refusals.empty() ? "" : Heading("Not fused");
  for (const Group& group : GroupedBy(EntriesOf(refusals), cause)) {
    const Json& first = *group[0];
    const std::string rule = first["rule"];
    text += Wrapped((rule == "fuse" ? "" : rule + ": ") + first["reason"].get<std::string>(), 2);
    if (first.contains("advice"))
      text += Styled(Wrapped("(" + first["advice"].get<std::string>() + ")", 2), Style::kDim);
    text += InstancesText(group, repeats);
  }
  return text;
}

std::string ExplainText(const Json& report, Repeats repeats) {
  if (report.contains("ir_after") || report.contains("kernel_source"))
    return report.value("ir_after", "") + report.value("kernel_source", "");
  std::string text = PlanSummaryText(report) + KernelsText(report["kernels"], repeats);
  if (!report["prepared"].empty())
    text += Heading("Run once, on the weights") + KernelsText(report["prepared"], repeats);
  text += HostStepsText(report["host_steps"]);
  if (!report.value("in_no_kernel", Json::array()).empty()) {
    text += Heading("In no kernel: constant, rewritten away, or a view that costs nothing") +
            Wrapped(Listed(report["in_no_kernel"]), 2);
  }
  text += repeats == Repeats::kOnce ? RewritesByRuleText(report["rewrites"])
                                    : NumberedDecisionsText(report);
  text += RefusalsText(report["refused"], repeats);
  return report.contains("ir") ? text + "\n" + report["ir"].get<std::string>() : text;
}

}  // namespace opfuse::cli
