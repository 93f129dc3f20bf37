// The library's reports as text for people.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace opfuse::cli {

using Json = nlohmann::ordered_json;

// A name from a model must not steer the terminal.
std::string Printable(std::string text);

std::string OptimizeText(const Json& report);
std::string RunText(const Json& report);
std::string CompareText(const Json& report);
std::string ExplainText(const Json& report);
std::string DevicesText(const Json& report);

}  // namespace opfuse::cli
