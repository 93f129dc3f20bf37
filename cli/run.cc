#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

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

Json Run(const Request& request) {
  const Model model = LoadModelToRun(request);
  Tensors inputs = ReadInputs(model, request);
  const size_t given = inputs.size();
  inputs.FillRandom(model, request.options).value();
  for (size_t i = given; i < inputs.size(); ++i) {
    Tell("input '" + inputs[i].name() + "' is not given, so it is random");
  }
  Options options = request.options;
  options.emplace_back("warm-up", "false");
  const Engine engine = model.Compile(options, inputs.views()).value();
  const Tensors outputs = engine.Run(inputs.views()).value();
  if (!request.outputs_folder.empty())
    outputs.WriteOutputs(model, request.options, request.outputs_folder, request.format).value();
  Json report = Json::parse(engine.Describe().value());
  if (report.contains("plan") && report["plan"]["rebuilt"].get<bool>())
    Tell("the plan file was rebuilt: " + report["plan"]["reason"].get<std::string>());
  report["outputs"] = Json::parse(outputs.Describe().value())["tensors"];
  return report;
}

}  // namespace

Command AddRunCommand(CLI::App& app, Request& request) {
  CLI::App& run = AddCompilingCommand(app, request, "run", "Run the model",
                                      "model.onnx --input x=x.npy --outputs out --format npy");
  run.add_option("--outputs", request.outputs_folder, "Write output_0.pb and so on")
      ->type_name("DIR");
  run.add_option("--format", request.format, "The format of the outputs")
      ->check(CLI::IsMember({"pb", "npy"}));
  AddFetchFlag(run, request);
  ForwardSwitch(run, request, "no-fuse", "Run one kernel for each ONNX node");
  return {&run, Run, RunText};
}

}  // namespace opfuse::cli
