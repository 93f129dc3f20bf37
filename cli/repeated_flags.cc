#include "cli/repeated_flags.h"

#include <format>
#include <map>

#include "opfuse/opfuse.hpp"

namespace opfuse::cli {
namespace {

std::string Trimmed(std::string text) {
  constexpr const char* kSpaces = " \t\r\n";
  text.erase(text.find_last_not_of(kSpaces) + 1);
  return text.erase(0, text.find_first_not_of(kSpaces));
}

}  // namespace

void CheckRepeats(const std::string& flag, const std::vector<std::string>& values, Takes takes) {
  if (takes == Takes::kMany) return;
  // A dimension's name may hold '=', and so may a file's.
  const bool ends_in_path = flag == "input" || flag == "expect";
  std::map<std::string, std::string> firsts;
  for (const std::string& value : values) {
    const size_t equals = ends_in_path ? value.find('=') : value.rfind('=');
    const std::string name = takes == Takes::kOne ? "" : Trimmed(value.substr(0, equals));
    const std::string& first = firsts.try_emplace(name, value).first->second;
    if (first == value) continue;
    throw Error(OPFUSE_INVALID_INPUT,
                std::format("--{} is given twice, as '{}' and as '{}'", flag, first, value));
  }
}

}  // namespace opfuse::cli
