// Defining flags, and the flags that several commands have.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "cli/repeated_flags.h"
#include "cli/request.h"

namespace opfuse::cli {

// These two pass a flag on to the library, which checks its values.
CLI::Option* Forward(CLI::App& command, Request& request, const std::string& name,
                     const std::string& form, const std::string& help, Takes takes = Takes::kOne);
CLI::Option* ForwardSwitch(CLI::App& command, Request& request, const std::string& name,
                           const std::string& help);

// Each has the flags of the one before it. `example` follows the command's name.
CLI::App& AddModelCommand(CLI::App& app, Request& request, const std::string& name,
                          const std::string& help, const std::string& example);
CLI::App& AddRewritingCommand(CLI::App& app, Request& request, const std::string& name,
                              const std::string& help, const std::string& example);
CLI::App& AddCompilingCommand(CLI::App& app, Request& request, const std::string& name,
                              const std::string& help, const std::string& example);

void AddAllFlag(CLI::App& command, Request& request, const std::string& help);
void AddFetchFlag(CLI::App& command, Request& request);
void AddTargetFlag(CLI::App& command, Request& request);
void AddReportFlag(CLI::App& command, Request& request);
void AddOutputFlag(CLI::App& command, Request& request, const std::string& form);

}  // namespace opfuse::cli
