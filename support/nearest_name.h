// What a mistyped name may have meant. The library and the command line both include this.
#pragma once

#include <algorithm>
#include <cctype>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace spelling {

// Letters added, dropped, replaced, or swapped with a neighbour.
inline size_t CountTypos(std::string_view typed, std::string_view meant) {
  std::vector typos(typed.size() + 1, std::vector<size_t>(meant.size() + 1));
  for (size_t i = 0; i <= typed.size(); ++i) {
    for (size_t j = 0; j <= meant.size(); ++j) {
      if (i == 0 || j == 0) {
        typos[i][j] = i + j;
        continue;
      }
      typos[i][j] = std::min({typos[i - 1][j] + 1, typos[i][j - 1] + 1,
                              typos[i - 1][j - 1] + (typed[i - 1] == meant[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && typed[i - 1] == meant[j - 2] && typed[i - 2] == meant[j - 1])
        typos[i][j] = std::min(typos[i][j], typos[i - 2][j - 2] + 1);
    }
  }
  return typos.back().back();
}

inline std::string InLowerCase(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// None if no name is near. The start of a name counts as one typo, and so does the end of a path.
inline std::optional<std::string> NearestName(const std::string& typed,
                                              const std::vector<std::string>& names) {
  const std::string lower = InLowerCase(typed);
  const auto typos = [&](const std::string& name) {
    const std::string meant = InLowerCase(name);
    const bool is_part = meant.starts_with(lower) || meant.ends_with("/" + lower);
    return is_part && lower.size() >= 3 && meant != lower ? 1 : CountTypos(lower, meant);
  };
  const auto nearest = std::ranges::min_element(names, {}, typos);
  if (nearest == names.end() || typos(*nearest) > nearest->size() / 3) return std::nullopt;
  return *nearest;
}

}  // namespace spelling
