#include "ir/onnx/text_rules.h"

#include "ir/error.h"

namespace opf {

std::vector<std::shared_ptr<const TextRule>> ParseRules(std::string_view /*text*/) {
  throw Unsupported("rules are not supported");
}

}  // namespace opf
