#include "frontend/import/kept_nodes.h"

#include <bit>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "frontend/import/node_importer.h"
#include "frontend/import/quantizers.h"

namespace opf {
namespace {

bool MayDraw(std::string_view op_type) {
  return op_type.starts_with("Random") || op_type == "Bernoulli" || op_type == "Multinomial" ||
         op_type == "Dropout";
}

}  // namespace

std::string KeyOfKeptNode(const Origin& origin, const std::vector<Value*>& operands) {
  constexpr int64_t kMostComparedBytes = 256;
  if (origin.signature.empty() || !IsStandardDomain(origin.proto->domain()) ||
      !IsKnownOperator(*origin.proto) || MayDraw(origin.op_type) || IsQuantizer(origin.op_type))
    return {};
  // Export writes one for each further name of an output, so merging two would only chain them.
  if (origin.op_type == "Identity") return {};
  std::string key = origin.signature;
  for (const Value* operand : operands) {
    const Tensor* tensor = operand->constant();
    if (tensor != nullptr && tensor->bytes() <= kMostComparedBytes) {
      absl::StrAppend(&key, " ", operand->type, tensor->view());
    } else {
      absl::StrAppend(&key, " ", std::bit_cast<uintptr_t>(operand));
    }
  }
  return key;
}

bool HasRepeatedKeptNodes(const Graph& graph) {
  absl::flat_hash_set<std::string> seen;
  for (const Node& node : graph.nodes()) {
    if (node.op != Op::kOpaque || node.spelling() == nullptr) continue;
    std::string key = KeyOfKeptNode(*node.spelling(), node.operands);
    if (!key.empty() && !seen.insert(std::move(key)).second) return true;
  }
  return false;
}

}  // namespace opf
