#include <algorithm>
#include <filesystem>
#include <format>
#include <set>

#include "cli/commands.h"
#include "cli/second_model_text.h"

namespace opfuse::cli {
namespace {

std::string SideRow(std::string_view label, const Json& side) {
  const std::string time = side["time_us"].is_null() ? "-" : Time(side["time_us"]);
  return std::format("{:<8} {:>12} {:>8} {:>12} {:>14}\n", label, time, side["kernels"].get<int>(),
                     Bytes(side["bytes"]), ErrorText(side["error"]));
}

std::string OutputNotes(const Json& output, bool has_second_model) {
  std::string text;
  const auto note = [&](const std::string& line) {
    text += Wrapped(std::format("{}: {}", output["name"].get<std::string>(), line), 0);
  };
  if (output["verdict"] != "passed") note(output["reason"]);
  if (!has_second_model && output.contains("expected") && output["expected"]["agrees"])
    note("as expected, with a difference of " + ErrorText(output["expected"]["error"]));
  if (const size_t count = output["near_discontinuity"]; count > 0)
    note(Counted(count, "element") + " within rounding of a discontinuity");
  if (const size_t count = output["not_finite"]; count > 0)
    note(Counted(count, "element") + " NaN or infinite");
  return text;
}

std::string VerdictText(const Json& report) {
  const std::string verdict = report["verdict"];
  const Style warning = verdict == "mismatch" ? Style::kRed : Style::kYellow;
  std::string text = Styled(verdict, report["passed"] ? Style::kGreen : warning);
  if (const Json& against = report["against"];
      !against.is_null() && against["relation"] != "same_types")
    return std::format("{}, as a {} model\n", text, against["relation"].get<std::string>());
  if (report["fused"]["time_us"].is_null() || !report["passed"]) return text + "\n";
  const double unfused_us = report["unfused"]["time_us"];
  const double fused_us = report["fused"]["time_us"];
  text += std::format(", at {:.2f}x the unfused speed", unfused_us / fused_us);
  if (const Json& split = report["unfused_split_us"]; !split.is_null()) {
    text += std::format(": {:.2f}x from fp32 on tensor cores, and {:.2f}x from fusion",
                        unfused_us / split.get<double>(), split.get<double>() / fused_us);
  }
  return text + "\n";
}

// A line that is too long goes on after a backslash, so that it can still be pasted.
std::string PastableText(const Json& words) {
  constexpr std::string_view kIndent = "    ";
  std::string text;
  std::string line;
  for (auto word = words.begin(); word != words.end();) {
    // A flag stays with its value.
    const auto is_flag = [](const Json& one) { return one.get<std::string>().starts_with("--"); };
    const auto next = std::find_if(word + 1, words.end(), is_flag);
    const std::string typed = Printable(ShellWords(Json(std::exchange(word, next), next)));
    if (!line.empty() && kIndent.size() + line.size() + typed.size() + 3 > kLineWidth)
      text += std::format("{}{} \\\n", kIndent, std::exchange(line, {}));
    line += (line.empty() ? "" : " ") + typed;
  }
  return std::format("{}{}{}\n", text, kIndent, line);
}

std::string OverflowText(const Json& overflow) {
  if (overflow.is_null()) return {};
  const Json& first = overflow["values"][0];
  const std::string name = first["name"];
  std::string what = name.empty() ? "An operand" : "The value " + name;
  if (!first["nodes"].empty()) what += std::format(", from {},", Listed(first["nodes"]));
  std::string line =
      std::format("{} reaches {:.3g}, and {} rounds it to fp16, which ends at 65504.", what,
                  first["largest"].get<double>(), first["read_by"].get<std::string>());
  if (const size_t more = overflow["values"].size() - 1; more > 0)
    line += std::format(" {} would overflow too.", Counted(more, "later value"));
  return Heading("Overflow") +
         Wrapped(line + " Such a run is repeated in tf32. To keep the rest in fp16, add", 2) +
         PastableText(overflow["mend"]) + "\n";
}

std::string CauseText(const Json& bisect) {
  if (bisect["cause"] == "expectation") {
    return "No rewrite or fusion causes it: the unfused result differs from the expected one too. "
           "Check the inputs, or allow more with --tolerance.";
  }
  if (bisect["cause"] == "tuning")
    return "No rewrite or fusion causes it, but a kernel that the tuner chose.";
  if (bisect["cause"] == "no_decision")
    return "No rewrite or fusion causes it: it also fails with --stop-after 0.";
  const Json& culprit = bisect["culprit"];
  const std::string rule = culprit["rule"];
  return std::format("Decision {} of {} causes it: {} {}", culprit["decision"].get<int>(),
                     bisect["decisions"].get<int>(),
                     rule == "fuse" ? "the fusion of" : "the rewrite " + rule + " on",
                     Listed(culprit["nodes"]));
}

std::string BisectText(const Json& bisect) {
  if (bisect.is_null()) return {};
  std::string text = Heading("Bisection") + Wrapped(CauseText(bisect), 2);
  if (!bisect["mend"].empty())
    text += "  The comparison passes with\n" + PastableText(bisect["mend"]);
  if (const Json& small = bisect["reproducer"]; !small.is_null()) {
    text += std::format("  A model of {} shows it:\n", Counted(small["nodes"].size(), "node"));
    text += PastableText(small["command"]);
  } else if (bisect["cause"] == "decision") {
    text += "  No small part of the model shows it by itself, so none was written.\n";
  }
  return text + "\n";
}

std::string CompareText(const Json& report) {
  std::string text =
      std::format("{}, {}, compiled in {:.1f} s\n", report["device"].get<std::string>(),
                  report["precision"].get<std::string>(), report["compile_s"].get<double>());
  if (report["fused"]["time_us"].is_null())
    text += "No GPU is in use: both sides were evaluated on the CPU, and there is no GPU time.\n";
  text += Heading(std::format("{:<8} {:>12} {:>8} {:>12} {:>14}", "", "time", "kernels",
                              "bytes moved", "error vs fp64"));
  text += SideRow("unfused", report["unfused"]) + SideRow("fused", report["fused"]) + "\n";
  const Json& against = report["against"];
  if (!against.is_null()) text += SecondModelText(against) + "\n";
  for (const Json& output : report["outputs"]) text += OutputNotes(output, !against.is_null());
  for (const std::string& part : {OverflowText(report["overflow"]), BisectText(report["bisect"])})
    text += text.ends_with("\n\n") && !part.empty() ? part.substr(1) : part;
  if (report["verdict"] == "mismatch" && report["bisect"].is_null() &&
      (against.is_null() || !against["explains_mismatch"]))
    text += "--bisect finds the rewrite or the fusion that causes it.\n";
  return text + VerdictText(report);
}

// Unless the user names one, --bisect writes its model to a new folder here.
Options WithReproducer(Options options) {
  std::string folder = "mismatch";
  for (int number = 2; std::filesystem::exists(folder); ++number)
    folder = "mismatch-" + std::to_string(number);
  options.emplace(options.begin(), "reproducer", folder);
  return options;
}

// The command that shows a mismatch on the small model, with the flags that hold for any model.
Json ReproducingCommand(const Json& reproducer, const Request& request) {
  const std::set<std::string> carried = {"device",   "precision",    "products",       "strict",
                                         "mma-sync", "disable-rule", "disable-emitter"};
  Json words = {"opfuse", "compare", reproducer["model"]};
  words.insert(words.end(), reproducer["flags"].begin(), reproducer["flags"].end());
  for (const auto& [name, value] : request.options) {
    if (!carried.contains(name)) continue;
    words.push_back("--" + name);
    if (value != "true") words.push_back(value);
  }
  for (const std::string& file : request.rule_files) words.insert(words.end(), {"--rules", file});
  return words;
}

Json Compare(const Request& request) {
  const Model model = LoadModelToRun(request);
  const Tensors inputs = ReadInputs(model, request);
  Json report = Json::parse(model.Compare(WithReproducer(request.options), inputs.views()).value());
  if (Json& bisect = report["bisect"]; !bisect.is_null() && !bisect["reproducer"].is_null())
    bisect["reproducer"]["command"] = ReproducingCommand(bisect["reproducer"], request);
  return report;
}

}  // namespace

Command AddCompareCommand(CLI::App& app, Request& request) {
  CLI::App& compare =
      AddCompilingCommand(app, request, "compare",
                          "Compare unfused with fused, or with expected outputs or a second model",
                          "model.onnx --inputs data --expected data --bisect");
  Forward(compare, request, "expected", "DIR", "Also compare with output_0.pb and so on");
  Forward(compare, request, "expect", "NAME=FILE",
          "Also compare one output with a .npy or .pb file", Takes::kOneForEachName);
  Forward(compare, request, "against", "OTHER.onnx", "Also compare with a second model");
  Forward(compare, request, "tolerance", "X", "The relative difference that those may have");
  Forward(compare, request, "samples", "DIR", "Many sets of inputs for --against");
  Forward(compare, request, "min-cosine", "X",
          "The cosine similarity that every sample must reach");
  Forward(compare, request, "min-top-1", "X", "The share of rows whose largest element must agree");
  Forward(compare, request, "min-top-k", "X", "The share of each row's k largest that must agree");
  Forward(compare, request, "top-k", "K", "That k, by default 5");
  Forward(compare, request, "max-error", "STATISTIC=X",
          "Bound the error: relative, p50, p90, p99 or max", Takes::kOneForEachName);
  ForwardSwitch(compare, request, "bisect", "Find the rewrite or fusion that causes a mismatch");
  Forward(compare, request, "reproducer", "DIR",
          "Where --bisect writes a small model that shows it");
  AddFetchFlag(compare, request);
  AddReportFlag(compare, request);
  return {&compare, Compare, CompareText};
}

}  // namespace opfuse::cli
