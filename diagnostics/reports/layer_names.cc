#include "diagnostics/reports/layer_names.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"

namespace opf {
namespace {

bool Multiplies(const std::shared_ptr<const Origin>& node) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"MatMul", "Gemm", "Conv", "Einsum", "Attention"},
      [&](std::string_view word) { return absl::StrContains(node->op_type, word); });
}

// Text and numbers by turns, starting with text.
std::vector<std::string> SplitAtNumbers(const std::string& name) {
  std::vector<std::string> parts(1);
  for (const char letter : name) {
    if (absl::ascii_isdigit(letter) == (parts.size() % 2 == 1)) parts.emplace_back();
    parts.back() += letter;
  }
  return parts;
}

std::vector<std::string> WithoutNumbers(std::vector<std::string> parts) {
  for (size_t i = 1; i < parts.size(); i += 2) parts[i].clear();
  return parts;
}

}  // namespace

std::string LayerOf(const Launch& launch) {
  const Origins nodes = launch.nodes();
  if (nodes.empty()) return launch.name();
  if (const auto matmul = std::ranges::find_if(nodes, Multiplies);
      launch.cost.flops > 0 && matmul != nodes.end())
    return (*matmul)->name;
  std::map<std::string, int> counts;
  for (const auto& node : nodes) {
    const size_t slash = node->name.rfind('/');
    if (slash != std::string::npos && slash > 0) ++counts[node->name.substr(0, slash)];
  }
  const auto most =
      std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
  return most != counts.end() && most->second > 1 ? most->first : nodes.back()->name;
}

std::vector<std::string> FoldNumbers(const std::vector<std::string>& names) {
  std::map<std::vector<std::string>, std::vector<std::string>> patterns;
  for (const std::string& name : names) {
    const std::vector<std::string> parts = SplitAtNumbers(name);
    std::vector<std::string>& pattern =
        patterns.try_emplace(WithoutNumbers(parts), parts).first->second;
    for (size_t i = 1; i < parts.size(); i += 2) {
      if (pattern[i] != parts[i]) pattern[i] = "*";
    }
  }
  std::vector<std::string> folded;
  folded.reserve(names.size());
  for (const std::string& name : names)
    folded.push_back(absl::StrJoin(patterns[WithoutNumbers(SplitAtNumbers(name))], ""));
  return folded;
}

}  // namespace opf
