// The command line. It uses the public API and nothing else of opfuse.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "cli/repeated_flags.h"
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
  Repeats repeats = Repeats::kOnce;
};

// Passes a flag's values on to the library, which checks them.
void Forward(CLI::App& command, Request& request, const std::string& name, const std::string& form,
             const std::string& help, Takes takes = Takes::kOne) {
  const auto add = [&request, name, takes](const std::vector<std::string>& values) {
    CheckRepeats(name, values, takes);
    for (const std::string& value : values) request.options.emplace_back(name, value);
  };
  command.add_option_function<std::vector<std::string>>("--" + name, add, help)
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

void AddReportFlag(CLI::App& command, Request& request) {
  Forward(command, request, "report", "FILE.html",
          "Write a page with the graphs, kernels and times");
}

CLI::App& AddModelCommand(CLI::App& app, Request& request, const std::string& name,
                          const std::string& help, const std::string& example) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.footer("Example:\n  opfuse " + name + " " + example);
  command.add_option("MODEL", request.model, "An ONNX file, or a plan")->required();
  Forward(command, request, "device", "auto|cpu|cuda[:N]",
          "Where to run; auto is the GPU if there is one");
  Forward(command, request, "precision", "fp32|tf32|fp16|bf16",
          "What the matmuls and convolutions of an fp32 model may use");
  Forward(command, request, "dim", "NAME=SIZE",
          "Fix a dimension, or bound it as NAME=LEAST:TYPICAL:MOST", Takes::kOneForEachName);
  Forward(command, request, "shape", "INPUT=1,3,224,224", "Fix an input's shape",
          Takes::kOneForEachName);
  ForwardSwitch(command, request, "strict", "Allow no rewrite that reorders rounding");
  command.add_option("--rules", request.rule_files, "Apply rewrite rules, written as ONNX text")
      ->option_text("FILE")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false);
  command
      .add_option("--define", request.definition_files,
                  "Give custom operators bodies, as ONNX text")
      ->option_text("FILE")
      ->check(CLI::ExistingFile)
      ->allow_extra_args(false);
  Forward(command, request, "disable-rule", "RULE", "Turn off one rewrite rule", Takes::kMany);
  Forward(command, request, "isolate", "NODE",
          "Fuse this node with no other; * stands for any text", Takes::kMany);
  Forward(command, request, "stop-after", "N", "Take only the first N rewrites and fusions");
  // At once, so that an error in another flag is JSON too.
  command.add_flag("--json", request.json, "Print one JSON object")->trigger_on_parse();
  return command;
}

CLI::App& WithCompileFlags(CLI::App& command, Request& request) {
  command.add_option("--inputs", request.inputs_folder, "Read NAME.npy, or input_0.pb and so on")
      ->type_name("DIR|FILE.npz");
  command
      .add_option("--input", request.input_files,
                  "One input: a .npy or .pb file, or true, 3 or 0.5")
      ->option_text("NAME=FILE|VALUE")
      ->allow_extra_args(false);
  Forward(command, request, "seed", "N", "Seed the random values of the inputs that are not given");
  Forward(command, request, "products", "auto|library|generated",
          "Who computes matmuls and convolutions");
  Forward(command, request, "disable-emitter", "EMITTER",
          "Turn off loop, row, tile, attention or library", Takes::kMany);
  Forward(command, request, "keep-fp32", "NODE", "Keep this node in fp32 under --precision",
          Takes::kMany);
  ForwardSwitch(command, request, "mma-sync",
                "Generate matmuls and convolutions for sm_80, even on Hopper");
  ForwardSwitch(command, request, "no-tune", "Time nothing, and take the cost model's choices");
  return command;
}

std::string ReadText(const std::string& path) {
  const std::ifstream file(path);
  if (!file)
    throw Error(OPFUSE_INVALID_INPUT, "cannot read '" + path + "': " + std::strerror(errno));
  std::string text = (std::ostringstream() << file.rdbuf()).str();
  // The library would take it to end there.
  if (text.find('\0') != std::string::npos)
    throw Error(OPFUSE_INVALID_INPUT, "'" + path + "' is not UTF-8 text");
  return text;
}

Model LoadModel(const Request& request) {
  Model model = Model::Load(request.model).value();
  for (const std::string& file : request.definition_files) {
    const std::string text = ReadText(file);
    try {
      model = model.Define(text).value();
    } catch (const Error& error) {
      throw Error(error.code(), "'" + file + "': " + error.what());
    }
  }
  return model;
}

std::pair<std::string, std::string> SplitInput(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) {
    throw Error(OPFUSE_INVALID_INPUT,
                "--input takes NAME=FILE or NAME=VALUE, not '" + assignment + "'");
  }
  return {assignment.substr(0, equals), assignment.substr(equals + 1)};
}

// The library knows the model's files, but not those that are read here.
void ProtectInputs(Request& request) {
  const auto protect = [&](const std::string& path) {
    request.options.emplace_back("protect", path);
  };
  std::ranges::for_each(request.rule_files, protect);
  std::ranges::for_each(request.definition_files, protect);
  if (!request.inputs_folder.empty()) protect(request.inputs_folder);
  for (const std::string& assignment : request.input_files) protect(SplitInput(assignment).second);
}

Tensors ReadInputs(const Model& model, const Request& request) {
  Tensors inputs = Tensors::Create().value();
  if (!request.inputs_folder.empty()) inputs.ReadFolder(model, request.inputs_folder).value();
  for (const std::string& assignment : request.input_files) {
    const auto [name, value] = SplitInput(assignment);
    inputs.ReadInput(model, name, value).value();
  }
  return inputs;
}

Json Run(const Model& model, const Request& request) {
  Tensors inputs = ReadInputs(model, request);
  const size_t given = inputs.size();
  inputs.FillRandom(model, request.options).value();
  for (size_t i = given; i < inputs.size(); ++i) {
    Tell("input '" + inputs[i].name() + "' is not given, so it is random");
  }
  const Engine engine = model.Compile(request.options, inputs.views()).value();
  const Tensors outputs = engine.Run(inputs.views()).value();
  if (!request.outputs_folder.empty())
    outputs.WriteOutputs(model, request.options, request.outputs_folder, request.format).value();
  Json report = Json::parse(engine.Describe().value());
  if (report.contains("plan") && report["plan"]["rebuilt"].get<bool>())
    Tell("the plan was rebuilt: " + report["plan"]["reason"].get<std::string>());
  report["outputs"] = Json::parse(outputs.Describe().value())["tensors"];
  return report;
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

Json Compare(const Model& model, const Request& request, const Tensors& inputs) {
  Json report = Json::parse(model.Compare(WithReproducer(request.options), inputs.views()).value());
  if (Json& bisect = report["bisect"]; !bisect.is_null() && !bisect["reproducer"].is_null())
    bisect["reproducer"]["command"] = ReproducingCommand(bisect["reproducer"], request);
  return report;
}

// Only ASCII, so that no name from a model can steer the terminal.
std::string JsonText(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

int Execute(const std::string& command, const Request& request) {
  const auto print = [&](const Json& report, const std::function<std::string(const Json&)>& text) {
    if (!(std::cout << (request.json ? JsonText(report) : text(report)) << std::flush))
      throw Error(OPFUSE_INVALID_INPUT, "cannot write to stdout");
    return report.value("passed", true) ? kSuccess : kMismatch;
  };
  if (command == "devices") return print(Json::parse(Devices().value()), DevicesText);
  const Model model = LoadModel(request);
  if (command == "optimize")
    return print(Json::parse(model.Optimize(request.output, request.options).value()),
                 OptimizeText);
  if (command != "explain") {
    if (const std::string warning = CheckDevice(request.options).value(); !warning.empty())
      Tell("warning: " + warning);
  }
  if (command == "run") return print(Run(model, request), RunText);
  const Tensors inputs = ReadInputs(model, request);
  if (command == "compile") {
    return print(
        Json::parse(model.WritePlan(request.output, request.options, inputs.views()).value()),
        CompileText);
  }
  if (command == "explain") {
    return print(Json::parse(model.Explain(request.options, inputs.views()).value()),
                 [&](const Json& report) { return ExplainText(report, request.repeats); });
  }
  if (command == "profile") {
    return print(Json::parse(model.Profile(request.options, inputs.views()).value()),
                 [&](const Json& report) { return ProfileText(report, request.repeats); });
  }
  return print(Compare(model, request, inputs), CompareText);
}

void DefineCommands(CLI::App& app, Request& request) {
  CLI::App& optimize =
      AddModelCommand(app, request, "optimize", "Write an optimized, standard ONNX file",
                      "model.onnx -o fast.onnx");
  optimize.add_option("-o,--output", request.output, "The file to write")
      ->type_name("OUT.onnx")
      ->required();
  Forward(optimize, request, "opset", "N", "Upgrade the file, so that newer operators can be used");
  Forward(optimize, request, "from", "TENSOR", "Make this tensor an input, and drop what gave it",
          Takes::kMany);
  Forward(optimize, request, "to", "TENSOR", "Keep only what gives this tensor", Takes::kMany);
  Forward(optimize, request, "samples", "DIR|FILE.npz",
          "Inputs on which --precision measures ranges");
  Forward(optimize, request, "seed", "N",
          "Seed the random values of the inputs that are not given");
  Forward(optimize, request, "keep-fp32", "NODE", "Keep this node in fp32 under --precision",
          Takes::kMany);
  CLI::Option* functions =
      ForwardSwitch(optimize, request, "functions", "Write each fusion as a model-local function");
  ForwardSwitch(optimize, request, "inline", "Write no functions, which is the default")
      ->excludes(functions);

  CLI::App& run =
      WithCompileFlags(AddModelCommand(app, request, "run", "Run the model",
                                       "model.onnx --input x=x.npy --outputs out --format npy"),
                       request);
  run.add_option("--outputs", request.outputs_folder, "Write output_0.pb and so on")
      ->type_name("DIR");
  run.add_option("--format", request.format, "The format of the outputs")
      ->check(CLI::IsMember({"pb", "npy"}));
  ForwardSwitch(run, request, "no-fuse", "Run one kernel for each ONNX node");

  CLI::App& compare =
      WithCompileFlags(AddModelCommand(app, request, "compare",
                                       "Compare unfused with fused: time, kernels, bytes and error",
                                       "model.onnx --inputs data --expected data --bisect"),
                       request);
  Forward(compare, request, "expected", "DIR", "Also compare with output_0.pb and so on");
  Forward(compare, request, "expect", "NAME=FILE",
          "Also compare one output with a .npy or .pb file", Takes::kOneForEachName);
  Forward(compare, request, "against", "OTHER.onnx", "Also compare with a second model");
  Forward(compare, request, "tolerance", "X", "The relative difference that those may have");
  ForwardSwitch(compare, request, "bisect", "Find the rewrite or fusion that causes a mismatch");
  Forward(compare, request, "reproducer", "DIR",
          "Where --bisect writes a small model that shows it");
  AddReportFlag(compare, request);

  CLI::App& explain = WithCompileFlags(
      AddModelCommand(app, request, "explain", "List the kernels, and why the rest did not fuse",
                      "model.onnx --target h100 --dim batch=8"),
      request);
  Forward(explain, request, "target", "GPU", "Compile for a100, h100, h200, l40s or rtx5090");
  ForwardSwitch(explain, request, "no-fuse", "Explain the unfused plan");
  AddAllFlag(explain, request, "List repeated layers too, and number each decision");
  Forward(explain, request, "node", "NODE", "Show only what touches this node", Takes::kMany);
  Forward(explain, request, "kernel", "N", "Print only the source of this kernel");
  Forward(explain, request, "ir-after", "PASS",
          "Print only the IR after this pass, such as simplify");
  ForwardSwitch(explain, request, "source", "Print each kernel's source, and the fused IR");
  ForwardSwitch(explain, request, "assemble", "Compile every candidate kernel into the cache");
  AddReportFlag(explain, request);

  CLI::App& profile = WithCompileFlags(
      AddModelCommand(app, request, "profile", "Time each kernel, against its roofline time",
                      "model.onnx --dim batch=8 --trace trace.json --report profile.html"),
      request);
  ForwardSwitch(profile, request, "no-fuse", "Profile the unfused plan");
  AddAllFlag(profile, request, "List repeated layers too, in the order of the run");
  Forward(profile, request, "trace", "FILE.json", "Write a trace for Perfetto");
  AddReportFlag(profile, request);

  CLI::App& compile =
      WithCompileFlags(AddModelCommand(app, request, "compile",
                                       "Write a plan, which loads without compiling or tuning",
                                       "model.onnx --dim batch=1:8:64 -o model.plan"),
                       request);
  compile.add_option("-o,--output", request.output, "The file to write")
      ->type_name("OUT.plan")
      ->required();

  CLI::App& devices = *app.add_subcommand("devices", "List the devices");
  devices.footer("Example:\n  opfuse devices --json");
  devices.add_flag("--json", request.json, "Print one JSON object");
}

int Fail(const Request& request, const std::string& message, ExitStatus status) {
  Tell(message);
  if (request.json) std::cout << JsonText({{"error", message}});
  return status;
}

int Main(int argc, char** argv) {
  opfuse_set_caller(OPFUSE_CALLER_COMMAND_LINE);
  // A write past the file size limit should fail like any other, and clean up after itself.
  std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Fuses the operators of an ONNX model, and runs it on the GPU.", "opfuse");
  app.footer("Example:\n  opfuse compare model.onnx");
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
    CheckRepeats("input", request.input_files, Takes::kOneForEachName);
    ProtectInputs(request);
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
