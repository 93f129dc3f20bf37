// A product's columns may be cut into sections that go different ways, as rotated queries and keys
// and plain values do. Joining them again makes one result, which the product's kernel can store.
#pragma once

#include <string_view>

#include "passes/pass.h"

namespace opf {

// The text of such a Concat. Its operands are [rows, columns] in fp32.
inline constexpr std::string_view kSections = "sections";
inline bool JoinsSections(const Node& node) {
  return node.op == Op::kConcat && node.attributes.text == kSections;
}

void JoinSections(Graph& graph, PassContext& context);

}  // namespace opf
