// Users' rewrite rules, written as ONNX functions in ONNX's text format.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

namespace opf {

struct TextRule;

std::vector<std::shared_ptr<const TextRule>> ParseRules(std::string_view text);

}  // namespace opf
