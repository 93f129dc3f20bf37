// The commands. Each has a file with its flags, its call of the library and its text.
#pragma once

#include <functional>
#include <string>

#include "cli/flags.h"

namespace opfuse::cli {

struct Command {
  const CLI::App* flags;
  std::function<Json(const Request&)> execute;
  std::function<std::string(const Json&)> text;  // Of what that gave, unless JSON is asked for.
};

Command AddInspectCommand(CLI::App& app, Request& request);
Command AddOptimizeCommand(CLI::App& app, Request& request);
Command AddRunCommand(CLI::App& app, Request& request);
Command AddCompareCommand(CLI::App& app, Request& request);
Command AddExplainCommand(CLI::App& app, Request& request);
Command AddProfileCommand(CLI::App& app, Request& request);
Command AddBenchCommand(CLI::App& app, Request& request);
Command AddCompileCommand(CLI::App& app, Request& request);
Command AddDevicesCommand(CLI::App& app, Request& request);

}  // namespace opfuse::cli
