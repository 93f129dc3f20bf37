#include "cli/text.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <format>
#include <iostream>
#include <map>
#include <sstream>

namespace opfuse::cli {
namespace {

// How many bytes at the start of `text` are a control character: C0, C1, or one that ends a line or
// sets the direction of text.
size_t ControlBytes(std::string_view text) {
  const auto is_between = [&](std::string_view first, std::string_view last) {
    const std::string_view start = text.substr(0, first.size());
    return start >= first && start <= last;
  };
  if (static_cast<unsigned char>(text[0]) < ' ' || text[0] == '\x7f') return 1;
  if (is_between("\xc2\x80", "\xc2\x9f")) return 2;
  const std::array<char, 3> last_override = {'\xe2', '\x80', '\xae'};
  const std::array<char, 3> first_isolate = {'\xe2', '\x81', '\xa6'};
  const bool turns = is_between("\xe2\x80\xa8", {last_override.data(), 3}) ||
                     is_between({first_isolate.data(), 3}, "\xe2\x81\xa9");
  return turns ? 3 : 0;
}

// Widths count bytes, since no character takes more columns than that.
size_t StartOfCharacter(std::string_view text, size_t position) {
  constexpr size_t kMostContinuationBytes = 3;
  for (size_t step = 0; step < kMostContinuationBytes && (text[position] & 0xc0) == 0x80; ++step)
    --position;
  return position;
}

bool UsesColor() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value == nullptr ? "" : value);
  };
  return isatty(STDOUT_FILENO) != 0 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    const size_t control = ControlBytes(text);
    printable += control > 0 ? '?' : text[0];
    text.remove_prefix(std::max<size_t>(control, 1));
  }
  return printable;
}

std::string Wrapped(std::string_view text, size_t indent, std::string_view lead) {
  const std::string printable = Printable(text);
  const size_t room = kLineWidth - indent;
  std::string lines;
  for (text = printable; !text.empty(); lead = {}) {
    size_t end = text.size() <= room ? text.size() : text.rfind(' ', room);
    if (end > room) end = StartOfCharacter(text, room);
    lines += std::format("{:<{}}", lead, std::max<size_t>(indent, 1)).substr(0, indent);
    lines += std::format("{}\n", text.substr(0, end));
    text.remove_prefix(end < text.size() && text[end] == ' ' ? end + 1 : end);
  }
  return lines;
}

std::string Elided(std::string_view text, size_t width) {
  std::string printable = Printable(text);
  if (printable.size() <= width) return printable;
  const size_t side = width / 2 - 4;
  return printable.substr(0, StartOfCharacter(printable, side)) + "..." +
         printable.substr(StartOfCharacter(printable, printable.size() - side));
}

void Tell(const std::string& message) {
  std::istringstream lines("opfuse: " + message);
  for (std::string line; std::getline(lines, line);)
    std::cerr << (isatty(STDERR_FILENO) != 0 ? Wrapped(line, 0) : Printable(line) + "\n");
}

std::string Styled(std::string_view text, Style style) {
  static const bool kUsesColor = UsesColor();
  if (!kUsesColor) return std::string(text);
  const bool ends_line = text.ends_with('\n');
  return std::format("\x1b[{}m{}\x1b[0m{}", static_cast<int>(style),
                     text.substr(0, text.size() - (ends_line ? 1 : 0)), ends_line ? "\n" : "");
}

std::string Heading(std::string_view title) { return "\n" + Styled(title, Style::kBold) + "\n"; }

std::string Scaled(double amount, std::string_view unit) {
  constexpr std::array kPrefixes = {"", "K", "M", "G", "T"};
  size_t prefix = 0;
  for (; amount >= 1000 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1000;
  const std::string suffix = std::format("{}{}", kPrefixes[prefix], unit);
  return std::format("{:.{}f}{}{}", amount, prefix == 0 ? 0 : 1, suffix.empty() ? "" : " ", suffix);
}

std::string Bytes(double bytes) { return Scaled(bytes, "B"); }

std::string ErrorText(const Json& error) {
  return error.is_null() ? "inf" : std::format("{:.1e}", error.get<double>());
}

std::string Time(double us) {
  return us < 1e5 ? std::format("{:.1f} us", us) : std::format("{:.0f} ms", us / 1e3);
}

std::string Counted(size_t count, std::string_view noun) {
  return std::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string Listed(const Json& names) {
  std::string text;
  for (const Json& name : names)
    text += (text.empty() ? "" : ", ") + (name.is_string() ? name.get<std::string>() : name.dump());
  return text;
}

std::string SizesText(const Json& dims) {
  Json sizes = Json::array();
  for (const auto& [name, size] : dims.items()) sizes.push_back(name + "=" + size.dump());
  return Listed(sizes);
}

std::string ShellWords(const Json& words) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("-_./:=").find(static_cast<char>(c)) != std::string_view::npos;
  };
  std::string text;
  for (const std::string word : words) {
    const std::string_view quote = std::ranges::all_of(word, is_plain) ? "" : "'";
    text += std::format("{}{}", text.empty() ? "" : " ", quote);
    for (const char c : word) text += c == '\'' ? "'\\''" : std::string(1, c);
    text += quote;
  }
  return text;
}

std::vector<Group> GroupedBy(const Group& entries, const std::function<Json(const Json&)>& key) {
  std::vector<Group> groups;
  std::map<std::string, size_t> places;
  for (const Json* entry : entries) {
    const size_t place = places.try_emplace(key(*entry).dump(), groups.size()).first->second;
    if (place == groups.size()) groups.emplace_back();
    groups[place].push_back(entry);
  }
  return groups;
}

Group EntriesOf(const Json& list) {
  Group entries;
  for (const Json& entry : list) entries.push_back(&entry);
  return entries;
}

}  // namespace opfuse::cli
