// The command line. It uses the public API and nothing else of opfuse.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "cli/suggestions.h"
#include "cli/tables.h"
#include "opfuse/opfuse.hpp"

namespace opfuse::cli {
namespace {

enum ExitStatus { kSuccess = 0, kMismatch = 1, kBadInput = 2, kFailure = 3 };

struct Request {
  std::string model;
  Options options;
  std::vector<std::string> rule_files, definition_files;
  std::string output;
  std::string inputs_folder;
  std::vector<std::string> input_files;
  std::string outputs_folder;
  std::string format = "pb";
  bool json = false;
};

// Passes a flag's values on to the library, which checks them.
void Forward(CLI::App& command, Request& request, const std::string& name, const std::string& form,
             const std::string& help) {
  const auto add = [&request, name](const std::vector<std::string>& values) {
    for (const std::string& value : values) request.options.emplace_back(name, value);
  };
  command.add_option_function<std::vector<std::string>>("--" + name, add, help)
      ->type_name(form)
      ->allow_extra_args(false);
}

void ForwardSwitch(CLI::App& command, Request& request, const std::string& name,
                   const std::string& help) {
  const bool negated = name.starts_with("no-");
  const auto add = [&request, name, negated] {
    request.options.emplace_back(negated ? name.substr(3) : name, negated ? "false" : "true");
  };
  command.add_flag_callback("--" + name, add, help);
}

CLI::App& AddModelCommand(CLI::App& app, Request& request, const std::string& name,
                          const std::string& help, const std::string& example) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.footer("Example:\n  opfuse " + name + " " + example);
  command.add_option("MODEL", request.model, "An ONNX file")->required();
  Forward(command, request, "device", "auto|cpu|cuda[:N]",
          "Where to run; auto is the GPU if there is one");
  Forward(command, request, "precision", "fp32|tf32|fp16|bf16",
          "What the products of an fp32 model may use");
  Forward(command, request, "dim", "NAME=SIZE",
          "Fix a dimension, or bound it as NAME=LEAST:TYPICAL:MOST");
  Forward(command, request, "shape", "INPUT=1,3,224,224", "Fix an input's shape");
  ForwardSwitch(command, request, "strict", "Allow no rewrite that reorders rounding");
  command.add_option("--rules", request.rule_files, "Apply rewrite rules, written as ONNX text")
      ->type_name("FILE")
      ->check(CLI::ExistingFile.description(""))
      ->allow_extra_args(false);
  command
      .add_option("--define", request.definition_files,
                  "Give custom operators bodies, as ONNX text")
      ->type_name("FILE")
      ->check(CLI::ExistingFile.description(""))
      ->allow_extra_args(false);
  command.add_flag("--json", request.json, "Print one JSON object");
  return command;
}

CLI::App& WithCompileFlags(CLI::App& command, Request& request) {
  command
      .add_option("--inputs", request.inputs_folder, "Read ONNX test data: input_0.pb and so on")
      ->type_name("DIR");
  command.add_option("--input", request.input_files, "Read one input from a .npy or .pb file")
      ->type_name("NAME=FILE")
      ->allow_extra_args(false);
  Forward(command, request, "seed", "N", "Seed the random values of the inputs that are not given");
  Forward(command, request, "products", "auto|library|generated",
          "Who computes matmuls and convolutions");
  ForwardSwitch(command, request, "mma-sync", "Generate products for sm_80, even on Hopper");
  ForwardSwitch(command, request, "no-tune", "Time nothing, and take the cost model's choices");
  return command;
}

std::string ReadText(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

Model LoadModel(const Request& request) {
  Model model = Model::Load(request.model).value();
  for (const std::string& file : request.definition_files)
    model = model.Define(ReadText(file)).value();
  return model;
}

Tensors ReadInputs(const Model& model, const Request& request) {
  Tensors inputs = Tensors::Create().value();
  if (!request.inputs_folder.empty()) inputs.ReadFolder(model, request.inputs_folder).value();
  for (const std::string& assignment : request.input_files) {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos || equals == 0) {
      throw Error(OPFUSE_INVALID_INPUT, "--input takes NAME=FILE, not '" + assignment + "'");
    }
    inputs.ReadFile(assignment.substr(0, equals), assignment.substr(equals + 1)).value();
  }
  return inputs;
}

Json Run(const Model& model, const Request& request) {
  Tensors inputs = ReadInputs(model, request);
  const size_t given = inputs.size();
  inputs.FillRandom(model, request.options).value();
  for (size_t i = given; i < inputs.size(); ++i) {
    std::cerr << "opfuse: input '" << Printable(inputs[i].name())
              << "' is not given, so it is random\n";
  }
  const Engine engine = model.Compile(request.options, inputs.views()).value();
  const Tensors outputs = engine.Run(inputs.views()).value();
  if (!request.outputs_folder.empty())
    outputs.WriteFolder(request.outputs_folder, request.format).value();
  Json report = Json::parse(engine.Describe().value());
  report["outputs"] = Json::parse(outputs.Describe().value())["tensors"];
  return report;
}

int Execute(const std::string& command, const Request& request) {
  const auto print = [&](const Json& report, std::string (*text)(const Json&)) {
    std::cout << (request.json ? report.dump(2) + "\n" : text(report)) << std::flush;
    return report.value("passed", true) ? kSuccess : kMismatch;
  };
  if (command == "devices") return print(Json::parse(Devices().value()), DevicesText);
  const Model model = LoadModel(request);
  if (command == "optimize")
    return print(Json::parse(model.Optimize(request.output, request.options).value()),
                 OptimizeText);
  if (command == "run") return print(Run(model, request), RunText);
  const Tensors inputs = ReadInputs(model, request);
  if (command == "explain")
    return print(Json::parse(model.Explain(request.options, inputs.views()).value()), ExplainText);
  return print(Json::parse(model.Compare(request.options, inputs.views()).value()), CompareText);
}

void DefineCommands(CLI::App& app, Request& request) {
  CLI::App& optimize =
      AddModelCommand(app, request, "optimize", "Write an optimized, standard ONNX file",
                      "model.onnx -o fast.onnx");
  optimize.add_option("-o,--output", request.output, "The file to write")
      ->type_name("OUT.onnx")
      ->required();
  Forward(optimize, request, "opset", "N", "Upgrade the file, so that newer operators can be used");
  ForwardSwitch(optimize, request, "inline", "Write no model-local functions");

  CLI::App& run =
      WithCompileFlags(AddModelCommand(app, request, "run", "Run the model",
                                       "model.onnx --input x=x.npy --outputs out --format npy"),
                       request);
  run.add_option("--outputs", request.outputs_folder, "Write output_0.pb and so on")
      ->type_name("DIR");
  run.add_option("--format", request.format, "The format of the outputs")
      ->check(CLI::IsMember({"pb", "npy"}));
  ForwardSwitch(run, request, "no-fuse", "Run one kernel for each ONNX node");

  WithCompileFlags(AddModelCommand(app, request, "compare",
                                   "Compare unfused with fused: time, kernels, bytes and error",
                                   "model.onnx --precision tf32"),
                   request);

  CLI::App& explain = WithCompileFlags(
      AddModelCommand(app, request, "explain", "List the kernels, and why the rest did not fuse",
                      "model.onnx --target h100 --dim batch=8"),
      request);
  Forward(explain, request, "target", "GPU", "Compile for a100, h100, h200, l40s or rtx5090");
  ForwardSwitch(explain, request, "no-fuse", "Explain the unfused plan");
  ForwardSwitch(explain, request, "source", "Print each kernel's source, and the fused IR");
  ForwardSwitch(explain, request, "assemble", "Compile every candidate kernel into the cache");

  CLI::App& devices = *app.add_subcommand("devices", "List the devices");
  devices.footer("Example:\n  opfuse devices --json");
  devices.add_flag("--json", request.json, "Print one JSON object");
}

int Fail(const Request& request, const std::string& message, ExitStatus status) {
  std::cerr << "opfuse: " << message << '\n';
  if (request.json)
    std::cout << Json{{"error", message}}.dump(2, ' ', false, Json::error_handler_t::replace)
              << '\n';
  return status;
}

int Main(int argc, char** argv) {
  // A write past the file size limit should fail like any other, and clean up after itself.
  std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Fuses the operators of an ONNX model, and runs it on the GPU.", "opfuse");
  app.set_version_flag("--version", std::string("opfuse ") + opfuse_version());
  app.require_subcommand(0, 1);
  Request request;
  if (isatty(STDERR_FILENO) != 0) request.options.emplace_back("progress", "true");
  DefineCommands(app, request);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      std::cerr << app.help();
      return kBadInput;
    }
    for (const std::string& file : request.rule_files)
      request.options.emplace_back("rules", ReadText(file));
    return Execute(app.get_subcommands()[0]->get_name(), request);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    return Fail(request,
                UnknownWordMessage(app).value_or(std::string(error.what()) + "; see --help"),
                kBadInput);
  } catch (const Error& error) {
    const bool bad_input =
        error.code() == OPFUSE_INVALID_INPUT || error.code() == OPFUSE_UNSUPPORTED;
    return Fail(request, error.what(), bad_input ? kBadInput : kFailure);
  }
}

}  // namespace
}  // namespace opfuse::cli

int main(int argc, char** argv) {
  try {
    return opfuse::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "opfuse: " << error.what() << '\n';
    return opfuse::cli::kFailure;
  }
}
