#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

std::string MeasurementRows(const std::string& runtime, const Json& measurements,
                            const Json& ours) {
  std::string text;
  for (const Json& row : measurements) {
    const Json& copies = row["copies"];
    text += std::format("{:<12} {:<7} {:>8}", runtime,
                        copies.is_null() ? "-"
                        : copies         ? "with"
                                         : "without",
                        row["contexts"].get<int>());
    for (const char* statistic : {"p50", "p90", "p99", "max"})
      text += std::format(" {:>11}", Time(row["latency_us"][statistic]));
    const double rate = row["per_s"];
    text += std::format(" {:>11.{}f}", rate, rate < 100 ? 2 : 0);
    for (const Json& own : ours) {
      // A runtime on the CPU takes and gives host memory.
      if (own["contexts"] == row["contexts"] && (own["copies"] == false) == (copies == false))
        text += std::format(" {:>9.2f}x", own["per_s"].get<double>() / rate);
    }
    text += "\n";
  }
  return text;
}

std::string SizeText(const Json& size) {
  Json shapes = Json::array();
  for (const auto& [name, shape] : size["inputs"].items()) shapes.push_back(name + shape.dump());
  std::string text =
      "\n" + Styled(Wrapped(size["dims"].empty() ? Listed(shapes) : SizesText(size["dims"]), 0),
                    Style::kBold);
  const Json& peer = size["against"];
  text += Styled(std::format("{:<12} {:<7} {:>8} {:>11} {:>11} {:>11} {:>11} {:>11}{}\n", "",
                             "copies", "contexts", "p50", "p90", "p99", "max", "runs/s",
                             peer.is_null() ? "" : "   speed-up"),
                 Style::kDim);
  text += MeasurementRows("opfuse", size["measurements"], Json::array());
  if (!peer.is_null())
    text += MeasurementRows(peer["runtime"], peer["measurements"], size["measurements"]);
  std::string facts = Counted(size["kernels"], "kernel");
  if (!size["gpu_us"].is_null()) {
    facts += std::format(", which take the GPU {} from a cold L2. Peak device memory {}",
                         Time(size["gpu_us"]), Bytes(size["peak_device_bytes"]));
  }
  text += Wrapped(facts + ".", 0);
  text += Wrapped(
      std::format(
          "Start-up {:.2f} s: {:.2f} to load, {:.2f} to compile and {:.2f} for the first run.",
          size["startup_s"].get<double>(), size["load_s"].get<double>(),
          size["compile_s"].get<double>(), size["first_run_s"].get<double>()),
      0);
  if (peer.is_null()) return text;
  return text +
         Wrapped(std::format("{} {} runs on its {}, and starts in {:.2f} s.",
                             peer["runtime"].get<std::string>(), peer["version"].get<std::string>(),
                             peer["provider"].get<std::string>(), peer["startup_s"].get<double>()),
                 0);
}

std::string BenchText(const Json& report) {
  std::string text = std::format("{}, {}\n", report["device"].get<std::string>(),
                                 report["precision"].get<std::string>());
  if (report["device"] == "cpu")
    text +=
        "No GPU is in use: opfuse's times are its reference evaluator's, and say nothing of a "
        "GPU's.\n";
  for (const Json& size : report["sizes"]) text += SizeText(size);
  return text;
}

Json Bench(const Request& request) {
  const Model model = LoadModelToRun(request);
  return Json::parse(model.Bench(request.options, ReadInputs(model, request).views()).value());
}

}  // namespace

Command AddBenchCommand(CLI::App& app, Request& request) {
  CLI::App& bench = AddCompilingCommand(
      app, request, "bench", "Measure latency, throughput, memory and start-up time",
      "model.onnx --sweep batch=1,8,32 --contexts 1,4 --report bench.html");
  Forward(bench, request, "sweep", "NAME=1,8,32", "Measure at each of these sizes",
          Takes::kOneForEachName);
  Forward(bench, request, "contexts", "1,4", "Measure with so many contexts at once");
  CLI::Option* seconds =
      Forward(bench, request, "seconds", "S", "How long each measurement takes, by default 1");
  Forward(bench, request, "runs", "N", "Or how many runs each context does")->excludes(seconds);
  Forward(bench, request, "against", "onnxruntime", "Time the installed ONNX Runtime too");
  // The Python package gives it, so the help leaves it out.
  Forward(bench, request, "peer", "WORD", "", Takes::kMany)->group("");
  ForwardSwitch(bench, request, "no-fuse", "Measure the unfused plan");
  AddReportFlag(bench, request);
  return {&bench, Bench, BenchText};
}

}  // namespace opfuse::cli
