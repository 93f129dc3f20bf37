// The command line. It uses the public API and nothing else of opfuse.
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "cli/commands.h"
#include "cli/suggestions.h"

namespace opfuse::cli {
namespace {

enum ExitStatus { kSuccess = 0, kMismatch = 1, kBadInput = 2, kFailure = 3 };

// Only ASCII, so that no name from a model can steer the terminal.
std::string JsonText(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

int Execute(const Command& command, const Request& request) {
  const Json report = command.execute(request);
  if (!(std::cout << (request.json ? JsonText(report) : command.text(report)) << std::flush))
    throw Error(OPFUSE_INVALID_INPUT, "cannot write to stdout");
  return report.value("passed", true) ? kSuccess : kMismatch;
}

int Fail(const Request& request, const std::string& message, ExitStatus status) {
  Tell(message);
  if (request.json) std::cout << JsonText({{"error", message}});
  return status;
}

int Main(int argc, char** argv) {
  opfuse_set_caller(OPFUSE_CALLER_COMMAND_LINE);
  // A graph is many small blocks, on which glibc's fast bins and small steps lose a tenth.
  mallopt(M_MXFAST, 0);
  mallopt(M_TOP_PAD, 16 << 20);
  // A write past the file size limit should fail like any other, and clean up after itself.
  std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Fuses the operators of an ONNX model, and runs it on the GPU.", "opfuse");
  app.footer("Example:\n  opfuse compare model.onnx");
  app.set_version_flag("--version", std::string("opfuse ") + opfuse_version());
  app.require_subcommand(0, 1);
  Request request;
  if (isatty(STDERR_FILENO) != 0) request.options.emplace_back("progress", "true");
  const std::vector<Command> commands = {
      AddInspectCommand(app, request), AddOptimizeCommand(app, request),
      AddRunCommand(app, request),     AddCompareCommand(app, request),
      AddExplainCommand(app, request), AddProfileCommand(app, request),
      AddBenchCommand(app, request),   AddCompileCommand(app, request),
      AddDevicesCommand(app, request)};
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      std::cerr << app.help();
      return kBadInput;
    }
    AddFileOptions(request);
    return Execute(*std::ranges::find(commands, app.get_subcommands()[0], &Command::flags),
                   request);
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
