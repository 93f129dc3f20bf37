// Text for a terminal of 100 columns.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace opfuse::cli {

using Json = nlohmann::ordered_json;

inline constexpr size_t kLineWidth = 100;

// A name from a model must not steer the terminal.
std::string Printable(std::string_view text);

// Makes `text` printable, and breaks it at spaces into indented lines. `lead` begins the first.
std::string Wrapped(std::string_view text, size_t indent, std::string_view lead = {});
// Printable, and with its middle left out if it is too long.
std::string Elided(std::string_view text, size_t width);

// Writes a message to stderr. It is wrapped only on a terminal, so that a log can be searched.
void Tell(const std::string& message);

// These are plain unless stdout is a terminal and NO_COLOR is not set.
enum class Style { kBold = 1, kDim = 2, kRed = 31, kGreen = 32, kYellow = 33 };
std::string Styled(std::string_view text, Style style);
std::string Heading(std::string_view title);

std::string Scaled(double amount, std::string_view unit);
std::string Bytes(double bytes);
// JSON has null for one that is not finite.
std::string ErrorText(const Json& error);
std::string Time(double us);
std::string Counted(size_t count, std::string_view noun);
std::string Listed(const Json& names);
// An object of sizes, as "batch=1, length=128".
std::string SizesText(const Json& dims);
// As they would be typed in a shell.
std::string ShellWords(const Json& words);

// The entries of a list that have equal keys, in the order in which each key first comes.
using Group = std::vector<const Json*>;
std::vector<Group> GroupedBy(const Group& entries, const std::function<Json(const Json&)>& key);
Group EntriesOf(const Json& list);

}  // namespace opfuse::cli
