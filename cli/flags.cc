#include "cli/flags.h"

namespace opfuse::cli {

CLI::Option* Forward(CLI::App& command, Request& request, const std::string& name,
                     const std::string& form, const std::string& help, Takes takes) {
  const auto add = [&request, name, takes](const std::vector<std::string>& values) {
    CheckRepeats(name, values, takes);
    for (const std::string& value : values) request.options.emplace_back(name, value);
  };
  return command.add_option_function<std::vector<std::string>>("--" + name, add, help)
      ->option_text(form)
      ->allow_extra_args(false);
}

CLI::Option* ForwardSwitch(CLI::App& command, Request& request, const std::string& name,
                           const std::string& help) {
  const bool negated = name.starts_with("no-");
  const auto add = [&request, name, negated] {
    request.options.emplace_back(negated ? name.substr(3) : name, negated ? "false" : "true");
  };
  return command.add_flag_callback("--" + name, add, help);
}

void AddAllFlag(CLI::App& command, Request& request, const std::string& help) {
  command.add_flag_callback("--all", [&request] { request.repeats = Repeats::kAll; }, help);
}

void AddFetchFlag(CLI::App& command, Request& request) {
  Forward(command, request, "fetch", "TENSOR",
          "Make this inner tensor an output too; * stands for any text", Takes::kMany);
}

void AddTargetFlag(CLI::App& command, Request& request) {
  Forward(command, request, "target", "GPU",
          "Compile for t4, a10, a100, l4, l40s, h100, h200, b200 or rtx5090");
}

void AddReportFlag(CLI::App& command, Request& request) {
  Forward(command, request, "report", "FILE.html",
          "Write an HTML report with the graphs, kernels and times");
}

void AddOutputFlag(CLI::App& command, Request& request, const std::string& form) {
  command.add_option("-o,--output", request.output, "The file to write")
      ->type_name(form)
      ->required();
}

CLI::App& AddModelCommand(CLI::App& app, Request& request, const std::string& name,
                          const std::string& help, const std::string& example) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.footer("Example:\n  opfuse " + name + " " + example);
  command.add_option("MODEL", request.model, "An ONNX file, or a plan file")->required();
  Forward(command, request, "dim", "NAME=SIZE",
          "Fix a dimension, or bound it as NAME=LEAST:TYPICAL:MOST", Takes::kOneForEachName);
  Forward(command, request, "shape", "INPUT=1,3,224,224", "Fix an input's shape",
          Takes::kOneForEachName);
  command
      .add_option("--define", request.definition_files,
                  "Give custom operators bodies, as ONNX text")
      ->option_text("FILE")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false);
  // At once, so that an error in another flag is JSON too.
  command.add_flag("--json", request.json, "Print one JSON object")->trigger_on_parse();
  return command;
}

CLI::App& AddRewritingCommand(CLI::App& app, Request& request, const std::string& name,
                              const std::string& help, const std::string& example) {
  CLI::App& command = AddModelCommand(app, request, name, help, example);
  Forward(command, request, "device", "auto|cpu|cuda[:N]",
          "Where to run; auto is the GPU if there is one");
  Forward(command, request, "precision", "fp32|tf32|fp16|bf16",
          "The precision in which an fp32 model may compute");
  ForwardSwitch(command, request, "strict", "Allow no rewrite that reorders rounding");
  command.add_option("--rules", request.rule_files, "Apply rewrite rules, written as ONNX text")
      ->option_text("FILE")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false);
  Forward(command, request, "disable-rule", "RULE", "Turn off one rewrite rule", Takes::kMany);
  Forward(command, request, "isolate", "NODE",
          "Fuse this node with no other; * stands for any text", Takes::kMany);
  Forward(command, request, "stop-after", "N", "Take only the first N rewrites and fusions");
  Forward(command, request, "keep-fp32", "NODE", "Keep this node in fp32 under --precision",
          Takes::kMany);
  Forward(command, request, "seed", "N",
          "Seed random operators, and the inputs that are not given");
  return command;
}

CLI::App& AddCompilingCommand(CLI::App& app, Request& request, const std::string& name,
                              const std::string& help, const std::string& example) {
  CLI::App& command = AddRewritingCommand(app, request, name, help, example);
  command.add_option("--inputs", request.inputs_folder, "Read NAME.npy, or input_0.pb and so on")
      ->type_name("DIR|FILE.npz");
  command
      .add_option("--input", request.input_files,
                  "One input: a .npy or .pb file, or true, 3 or 0.5")
      ->option_text("NAME=FILE|VALUE")
      ->allow_extra_args(false);
  Forward(command, request, "products", "auto|library|generated",
          "opfuse's kernels or NVIDIA's libraries, for matmuls");
  Forward(command, request, "disable-emitter", "EMITTER",
          "Turn off loop, row, tile, attention or library", Takes::kMany);
  ForwardSwitch(command, request, "mma-sync",
                "Generate matmuls and convolutions for sm_80, even on Hopper");
  Forward(command, request, "mimic", "GPU", "Run the plan that another GPU would get");
  ForwardSwitch(command, request, "exact-shapes",
                "Plan each shape alone, and pad none to a bucket");
  Forward(command, request, "max-workspace-mb", "MB",
          "The most GPU memory for intermediate values");
  ForwardSwitch(command, request, "no-tune", "Time nothing, and take the cost model's choices");
  return command;
}

}  // namespace opfuse::cli
