// What the command line asks for, and reading the files that it names.
#pragma once

#include <string>
#include <vector>

#include "cli/tables.h"
#include "opfuse/opfuse.hpp"

namespace opfuse::cli {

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

// After parsing: adds the options that stand for the files which are read here.
void AddFileOptions(Request& request);

Model LoadModel(const Request& request);
// For the commands that run it. It warns if the device `auto` falls to the CPU.
Model LoadModelToRun(const Request& request);
Tensors ReadInputs(const Model& model, const Request& request);

}  // namespace opfuse::cli
