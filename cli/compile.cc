#include <algorithm>
#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

std::string CompileText(const Json& report) {
  return Wrapped(std::format("Wrote {} ({}): {} for {}", report["output"].get<std::string>(),
                             Bytes(report["bytes"]), Counted(report["kernels"], "kernel"),
                             report["device"].get<std::string>()),
                 0);
}

Json Compile(const Request& request) {
  const bool has_target =
      std::ranges::count(request.options, "target", &Options::value_type::first) > 0;
  const Model model = has_target ? LoadModel(request) : LoadModelToRun(request);
  const Tensors inputs = ReadInputs(model, request);
  return Json::parse(model.WritePlan(request.output, request.options, inputs.views()).value());
}

}  // namespace

Command AddCompileCommand(CLI::App& app, Request& request) {
  CLI::App& compile = AddCompilingCommand(
      app, request, "compile", "Write a plan file, which loads without compiling or tuning",
      "model.onnx --dim batch=1:8:64 -o model.plan");
  AddOutputFlag(compile, request, "OUT.plan");
  AddTargetFlag(compile, request);
  return {&compile, Compile, CompileText};
}

}  // namespace opfuse::cli
