#include "cli/request.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "cli/repeated_flags.h"

namespace opfuse::cli {
namespace {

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

}  // namespace

void AddFileOptions(Request& request) {
  CheckRepeats("input", request.input_files, Takes::kOneForEachName);
  ProtectInputs(request);
  for (const std::string& file : request.rule_files)
    request.options.emplace_back("rules", ReadText(file));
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

Model LoadModelToRun(const Request& request) {
  Model model = LoadModel(request);
  if (const std::string warning = CheckDevice(request.options).value(); !warning.empty())
    Tell("warning: " + warning);
  return model;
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

}  // namespace opfuse::cli
