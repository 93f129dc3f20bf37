#include <algorithm>
#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

// To three figures, or a dash where there is none.
std::string Ratio(double amount, double per) {
  if (amount == 0 || per == 0) return "-";
  const double ratio = amount / per;
  return std::format("{:.{}f}", ratio, ratio < 10 ? 2 : ratio < 100 ? 1 : 0);
}

std::string ProfileRow(const Group& group, bool has_ceilings) {
  const Json& first = *group[0];
  const double us = SumOver(group, "time_us");
  std::string text = std::format(
      "{:>5} {:>5}x {:>11} {:>5.1f}% {:>6} {:>7}", first["number"].get<int>(), group.size(),
      Time(us / static_cast<double>(group.size())), 100 * SumOver(group, "share"),
      Ratio(SumOver(group, "bytes"), us * 1e3), Ratio(SumOver(group, "flops"), us * 1e6));
  if (has_ceilings) {
    text += std::format(" {:>7}  {:<10}", Ratio(us, SumOver(group, "floor_us")),
                        first["bound"].get<std::string>());
  }
  const std::string name = Elided(first["name"].get<std::string>(), kLineWidth - text.size() - 2);
  text += std::format("  {}\n", Styled(name, Style::kBold));
  constexpr size_t kIndent = 14;
  return text +
         Styled(Wrapped(NodesInALine(first["nodes"], kLineWidth - kIndent), kIndent), Style::kDim);
}

std::string SuspectsText(const Json& kernels) {
  Json numbers = Json::array();
  for (const Json& kernel : kernels) {
    if (kernel["beats_datasheet"]) numbers.push_back(kernel["number"]);
  }
  if (numbers.empty()) return {};
  return "\n" +
         Styled(
             Wrapped(
                 std::format(
                     "Faster than the datasheet allows, so the result is likely wrong: kernel {}. "
                     "Check it with `opfuse compare`.",
                     Listed(numbers)),
                 0),
             Style::kRed);
}

std::string ProfileText(const Json& report, Repeats repeats) {
  const Json& kernels = report["kernels"];
  const bool has_ceilings = !report["ceilings"].is_null();
  std::string text = std::format("{}: {} in {}\n", report["device"].get<std::string>(),
                                 Counted(kernels.size(), "kernel"), Time(report["time_us"]));
  text += has_ceilings
              ? "Peak rates: " + CeilingsText(report["ceilings"]) + "\n"
              : Wrapped(
                    "No GPU is in use: these are the times of the reference evaluator on each "
                    "kernel's body. They say nothing of a GPU's, and have no peak rates.",
                    0);
  text +=
      Heading(std::format("{:>5} {:>6} {:>11} {:>6} {:>6} {:>7}{}  kernel", "#", "count", "time",
                          "share", "GB/s", "TFLOP/s", has_ceilings ? " x ideal  bound     " : ""));
  std::vector<Group> groups = KernelGroups(kernels, repeats);
  if (repeats == Repeats::kOnce)
    std::ranges::stable_sort(groups, {},
                             [](const Group& group) { return -SumOver(group, "time_us"); });
  for (const Group& group : groups) text += ProfileRow(group, has_ceilings);
  if (const Json& error = report["median_prediction_error"]; !error.is_null())
    text += std::format("\nThe predicted times are off by {:.0f}% in the median.\n",
                        100 * error.get<double>());
  return text + SuspectsText(kernels);
}

Json Profile(const Request& request) {
  const Model model = LoadModelToRun(request);
  return Json::parse(model.Profile(request.options, ReadInputs(model, request).views()).value());
}

}  // namespace

Command AddProfileCommand(CLI::App& app, Request& request) {
  CLI::App& profile =
      AddCompilingCommand(app, request, "profile", "Time each kernel, against its roofline time",
                          "model.onnx --dim batch=8 --trace trace.json --report profile.html");
  ForwardSwitch(profile, request, "no-fuse", "Profile the unfused plan");
  AddAllFlag(profile, request, "List repeated layers too, in the order of the run");
  Forward(profile, request, "trace", "FILE.json", "Write a trace for Perfetto");
  AddReportFlag(profile, request);
  return {&profile, Profile,
          [&request](const Json& report) { return ProfileText(report, request.repeats); }};
}

}  // namespace opfuse::cli
