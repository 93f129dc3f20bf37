#include "passes/rewrite/merge_duplicates.h"

#include <algorithm>
#include <bit>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "frontend/import/quantizers.h"

namespace opf {
namespace {

// Larger constants are equal only when they share their bytes, so that weights stay unread.
constexpr int64_t kMaxComparedBytes = 4096;

bool IsMergeable(const Node& node) {
  if (node.op == Op::kComposite) {
    return !IsQuantizer(node.composite().name) && node.spelling() != nullptr &&
           !node.spelling()->signature.empty();
  }
  return node.op != Op::kInput && Info(node.op).kind != OpKind::kOther;
}

struct Key {
  Op op;
  std::vector<Value*> operands;
  std::string details;
  std::string_view data;  // Of a small constant.

  bool operator==(const Key&) const = default;

  template <class State>
  friend State AbslHashValue(State state, const Key& key) {
    return State::combine(std::move(state), key.op, key.operands, key.details, key.data);
  }
};

Key KeyOf(const Node& node) {
  Key key{node.op, node.operands};
  if (Info(node.op).commutative) std::ranges::sort(key.operands);
  if (node.op == Op::kComposite) {
    key.details = node.spelling()->signature;
  } else if (IsElementwise(node.op)) {
    key.details = Name(node.result()->dtype());
  } else if (node.op != Op::kConstant) {
    key.details = absl::StrCat(node.result()->type, ToText(node.attributes));
  } else if (const Tensor& tensor = *node.result()->constant();
             tensor.bytes() <= kMaxComparedBytes) {
    key.details = node.result()->type.ToString();
    key.data = tensor.view();
  } else {
    key.details = absl::StrCat(node.result()->type, std::bit_cast<uintptr_t>(tensor.data()));
  }
  return key;
}

// Every reader gets a copy of a view, so one that stood for all of them would name each in all
// their kernels.
bool IsViewWithinItsNodes(const Node& node) {
  return IsView(node.op) && std::ranges::any_of(node.result()->users, [&](const Node* user) {
           return user->origins == node.origins;
         });
}

}  // namespace

bool MergeDuplicates(Graph& graph, PassContext& context) {
  absl::flat_hash_map<Key, Node*> first_of;
  first_of.reserve(graph.next_id());
  bool changed = false;
  // Those that still stand are recorded again.
  std::erase_if(context.remarks, [](const Remark& remark) {
    return remark.kind == Remark::Kind::kDeclined && remark.rule == step::kMergeDuplicates;
  });
  for (Node& node : graph.nodes()) {
    if (!IsMergeable(node)) continue;
    Node& first = *first_of.emplace(KeyOf(node), &node).first->second;
    if (&first == &node) continue;
    if (!node.operands.empty()) {
      Origins origins = node.origins;
      if (!first.origins.empty()) Merge(origins, {first.origins.front()});
      if (!context.Decide(step::kMergeDuplicates, std::move(origins))) continue;
      if (!IsViewWithinItsNodes(node)) Merge(first.origins, node.origins);
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      Graph::ReplaceUses(node.results[i].get(), first.results[i].get());
    }
    changed = true;
  }
  graph.EraseDeadNodes();
  return changed;
}

}  // namespace opf
