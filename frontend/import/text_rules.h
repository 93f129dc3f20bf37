// Users' rewrite rules: two ONNX functions of one name, in the domains "pattern" and "replacement".
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph/builder.h"

namespace opf {

struct TextRule;

std::vector<std::shared_ptr<const TextRule>> ParseRules(std::string_view text);

const std::string& NameOf(const TextRule& rule);
// The versions of the operator sets that the replacement imports.
std::map<std::string, int64_t> ImportsOf(const TextRule& rule);
// Throws unless a file of this opset can hold the replacement.
void CheckFitsOpset(const TextRule& rule, int opset);

struct TextMatch {
  std::vector<const Node*> nodes;  // The root is the first.
  // With an opset of 0, the replacement's own holds. It throws if the types do not fit.
  std::function<Value*(Builder&, int opset)> replace;
};

// Only nodes with an id below `first_new_id` match, and they must still be as they were imported.
std::optional<TextMatch> Match(const TextRule& rule, const Node& root, int first_new_id);

}  // namespace opf
