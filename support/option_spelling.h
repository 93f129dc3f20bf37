// Messages name options as the caller writes them. None spells a flag by itself:
//   throw InvalidInput("the batch has no size; give it with ", SpellOption("dim", "batch=N"));
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace opf {

// The numbers are those of opfuse_caller.
enum class Caller { kLibrary, kCommandLine, kPython };

// For the whole process.
void SetCaller(Caller caller);

// The arguments are those of Options::Set.
//                     Command line    Python             Library
//   "stop-after"      --stop-after    the option stop_after, or stop-after
//   "tune", "false"   --no-tune       tune=False         the option tune set to "false"
//   "dim", "n=4"      --dim n=4       dim={"n": 4}       the option dim set to "n=4"
std::string SpellOption(std::string_view name);
std::string SpellOption(std::string_view name, std::string_view value);
// An option that is set several times: --dim m=2 --dim n=4, or dim={"m": 2, "n": 4}.
std::string SpellOptions(std::string_view name, const std::vector<std::string>& values);

// `opfuse explain FLAGS`, opfuse.explain or opfuse_explain.
std::string SpellCommand(std::string_view command, std::string_view flags = "");

// For advice about what is no option, such as the files of inputs. Other callers get nothing.
std::string IfCommandLine(std::string_view advice);

}  // namespace opf
