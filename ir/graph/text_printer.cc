#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "ir/graph/text.h"
#include "support/shortest_text.h"

namespace opf {
namespace {

constexpr int64_t kMaxPrintedElements = 16;

std::string Values(const Tensor& tensor) {
  std::vector<std::string> values;
  WithLane(tensor.dtype(), [&]<class Lane>(Lane) {
    for (const Lane value : tensor.ToVector<Lane>()) {
      const bool single = Widened(tensor.dtype()) == DType::kF32;
      values.push_back(single ? ShortestText(static_cast<float>(value)) : ShortestText(value));
    }
  });
  return absl::StrJoin(values, ",");
}

std::string AttributesText(const Node& node) {
  if (node.op != Op::kConstant) return ToText(node.attributes);
  const Tensor& tensor = *node.result()->constant();
  if (!IsComputable(tensor.dtype()) || tensor.elements() > kMaxPrintedElements) return "";
  return absl::StrCat(" values=[", Values(tensor), "]");
}

class Printer {
 public:
  std::string Print(const Graph& graph, const std::string& indent) {
    std::vector<std::string> inputs;
    for (const Value* input : graph.inputs()) {
      inputs.push_back(absl::StrCat(NameOf(input), ": ", input->type));
    }
    std::string text = absl::StrCat("graph(", absl::StrJoin(inputs, ", "), ") {\n");
    for (const Node& node : graph.nodes()) {
      if (node.op != Op::kInput) absl::StrAppend(&text, indent, "  ", Line(node, indent), "\n");
    }
    return absl::StrCat(text, indent, "}");
  }

 private:
  std::string Line(const Node& node, const std::string& indent) {
    if (node.op == Op::kReturn) return "return " + List(node.operands);
    std::string line = List(node.result_values());
    absl::StrAppend(&line, " = ", absl::AsciiStrToLower(Info(node.op).name), "(",
                    List(node.operands), ")", AttributesText(node), " : ",
                    absl::StrJoin(node.result_types(), ", "));
    if (node.inner_graph() != nullptr) {
      absl::StrAppend(&line, " ", Printer().Print(*node.inner_graph(), indent + "  "));
    }
    return line;
  }

  std::string List(const std::vector<Value*>& values) {
    return absl::StrJoin(values, ", ",
                         [&](std::string* out, const Value* value) { *out += NameOf(value); });
  }

  const std::string& NameOf(const Value* value) {
    std::string& name = names_[value];
    if (!name.empty()) return name;
    const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.'; };
    std::string wanted = std::ranges::all_of(value->name, is_plain) ? value->name : "";
    while (wanted.empty() || !taken_.insert(wanted).second) wanted = absl::StrCat("t", next_++);
    name = "%" + wanted;
    return name;
  }

  absl::flat_hash_map<const Value*, std::string> names_;
  absl::flat_hash_set<std::string> taken_;
  int next_ = 0;
};

}  // namespace

std::string ToText(const Graph& graph) { return Printer().Print(graph, "") + "\n"; }

}  // namespace opf
