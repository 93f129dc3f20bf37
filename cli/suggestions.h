// What a mistyped command or flag may have meant.
#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>

namespace opfuse::cli {

// After a failed parse: what is wrong with the first word that `app` did not know, if that is a
// command or a flag.
std::optional<std::string> UnknownWordMessage(const CLI::App& app);

}  // namespace opfuse::cli
