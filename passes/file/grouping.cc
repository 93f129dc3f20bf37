#include "passes/file/grouping.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "passes/fusion/region.h"
#include "passes/pass.h"

namespace opf {
namespace {

constexpr size_t kMaxGroupNodes = 64;

bool IsFusible(const Node& node) {
  if (node.op == Op::kComposite) {
    return std::ranges::none_of(node.body()->nodes(), [](const Node& inner) {
      return inner.op == Op::kBitCast || Info(inner.op).kind == OpKind::kContraction;
    });
  }
  return IsElementwise(node.op) || IsView(node.op);
}

void Group(Graph& graph, PassContext& context) {
  std::vector<const Node*> run;
  absl::flat_hash_set<const Node*> members;
  const auto in_run = [&](const Value* value) { return members.contains(value->producer); };
  const auto may_join = [&](const Node& node) {
    Origins origins = node.origins;
    for (const Node* member : run) Merge(origins, member->origins);
    return context.Decide(kFuseRule, std::move(origins));
  };
  for (Node& node : graph.nodes()) {
    if (Info(node.op).kind == OpKind::kSource) continue;
    if (!IsFusible(node) || run.size() == kMaxGroupNodes ||
        std::ranges::none_of(node.operands, in_run) || !may_join(node)) {
      if (run.size() > 1) Outline(graph, Region::Of(run, Region::Literals::kInputs), node, {});
      run.clear();
      members.clear();
    }
    if (node.op == Op::kOpaque) continue;
    run.push_back(&node);
    members.insert(&node);
  }
  graph.EraseDeadNodes();
}

}  // namespace

Pass GroupPass() { return {"group", Group}; }

}  // namespace opf
