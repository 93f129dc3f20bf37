#include "cli/suggestions.h"

#include <algorithm>
#include <format>
#include <vector>

#include "cli/text.h"
#include "support/nearest_name.h"

namespace opfuse::cli {
namespace {

using spelling::NearestName;

std::vector<const CLI::App*> AllCommands(const CLI::App& app) {
  return app.get_subcommands([](const CLI::App*) { return true; });
}

std::vector<std::string> FlagNames(const CLI::App& command) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options())
    std::ranges::copy(option->get_lnames(), std::back_inserter(names));
  return names;
}

std::string UnknownCommandMessage(const CLI::App& app, const std::string& word) {
  std::vector<std::string> names;
  for (const CLI::App* command : AllCommands(app)) names.push_back(command->get_name());
  const auto nearest = NearestName(word, names);
  return std::format("there is no command '{}'; {}", Printable(word),
                     nearest ? "did you mean " + *nearest + "?" : "see --help");
}

std::string UnknownFlagMessage(const CLI::App& app, const CLI::App& command,
                               const std::string& flag) {
  const std::string name = flag.substr(std::min(flag.find_first_not_of('-'), flag.size()));
  const std::string message =
      std::format("{} has no flag {}; ", command.get_name(), Printable(flag));
  std::string owners;
  for (const CLI::App* other : AllCommands(app)) {
    if (std::ranges::count(FlagNames(*other), name) > 0)
      owners += (owners.empty() ? "" : ", ") + other->get_name();
  }
  // Another command's flag is seldom a typo, unless it begins one of this command's.
  const auto nearest = NearestName(name, FlagNames(command));
  if (nearest && (owners.empty() || nearest->starts_with(name)))
    return message + "did you mean --" + *nearest + "?";
  return message + (owners.empty() ? "see --help" : "it belongs to " + owners);
}

}  // namespace

std::optional<std::string> UnknownWordMessage(const CLI::App& app) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const CLI::App& command = app.remaining().empty() && !chosen.empty() ? *chosen[0] : app;
  for (const std::string& word : command.remaining()) {
    if (word == "--") break;
    if (word.starts_with('-'))
      return UnknownFlagMessage(app, command, word.substr(0, word.find('=')));
    if (&command == &app) return UnknownCommandMessage(app, word);
  }
  return std::nullopt;
}

}  // namespace opfuse::cli
