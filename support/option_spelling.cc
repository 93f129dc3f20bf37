#include "support/option_spelling.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace opf {
namespace {

std::atomic<Caller> current_caller = Caller::kLibrary;

std::string AsFlag(std::string_view name, std::string_view value) {
  if (value == "true") return absl::StrCat("--", name);
  if (value == "false") return absl::StrCat("--no-", name);
  return absl::StrCat("--", name, " ", value);
}

std::string AsKeyword(std::string_view name) { return absl::StrReplaceAll(name, {{"-", "_"}}); }

bool TakesMapping(std::string_view name) { return name == "dim" || name == "shape"; }

std::string AsPythonValue(std::string_view name, std::string_view value) {
  if (TakesMapping(name)) {
    const size_t equals = value.rfind('=');
    const std::string sizes =
        absl::StrReplaceAll(value.substr(equals + 1), {{",", ", "}, {":", ", "}});
    const bool is_list = name == "shape" || sizes.find(',') != std::string::npos;
    return absl::StrCat("\"", value.substr(0, equals), "\": ", is_list ? "[" : "", sizes,
                        is_list ? "]" : "");
  }
  if (value == "true") return "True";
  if (value == "false") return "False";
  if (std::ranges::all_of(value, absl::ascii_isdigit)) return std::string(value);
  return absl::StrCat("\"", value, "\"");
}

}  // namespace

void SetCaller(Caller caller) { current_caller = caller; }

std::string SpellOption(std::string_view name) {
  if (current_caller == Caller::kCommandLine) return absl::StrCat("--", name);
  return absl::StrCat("the option ",
                      current_caller == Caller::kPython ? AsKeyword(name) : std::string(name));
}

std::string SpellOption(std::string_view name, std::string_view value) {
  return SpellOptions(name, {std::string(value)});
}

std::string SpellOptions(std::string_view name, const std::vector<std::string>& values) {
  const auto joined = [&](std::string_view separator, auto spell) {
    return absl::StrJoin(values, separator, [&](std::string* text, const std::string& value) {
      *text += spell(name, value);
    });
  };
  if (current_caller == Caller::kCommandLine) return joined(" ", AsFlag);
  if (current_caller == Caller::kLibrary)
    return absl::StrCat(SpellOption(name), " set to \"", absl::StrJoin(values, "\" and \""), "\"");
  const std::string listed = joined(", ", AsPythonValue);
  if (TakesMapping(name)) return absl::StrCat(name, "={", listed, "}");
  return absl::StrCat(AsKeyword(name), "=", values.size() == 1 ? listed : "[" + listed + "]");
}

std::string SpellCommand(std::string_view command, std::string_view flags) {
  if (current_caller == Caller::kCommandLine)
    return absl::StrCat("`opfuse ", command, flags.empty() ? "" : " ", flags, "`");
  return absl::StrCat(current_caller == Caller::kPython ? "opfuse." : "opfuse_", command);
}

std::string IfCommandLine(std::string_view advice) {
  return std::string(current_caller == Caller::kCommandLine ? advice : "");
}

}  // namespace opf
