#pragma once

#include <array>
#include <charconv>
#include <string>

namespace opf {

// The fewest digits that read back as `value`.
template <class Number>
std::string ShortestText(Number value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

}  // namespace opf
