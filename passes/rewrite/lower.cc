#include "passes/rewrite/lower.h"

#include "frontend/import/runnable.h"
#include "ir/graph/builder.h"

namespace opf {

void OpenComposites(Graph& graph) {
  ExpectSupportedNodes(graph);
  for (auto next = graph.nodes().begin(); next != graph.nodes().end();) {
    Node& node = *next++;
    if (node.op != Op::kComposite) continue;
    Builder builder(graph, node, node.origins);
    const std::vector<Expr> results = builder.Inline(*node.body(), node.operands);
    for (size_t i = 0; i < results.size(); ++i)
      Graph::ReplaceUses(node.results[i].get(), results[i]);
  }
  graph.EraseDeadNodes();
}

Pass LowerPass() {
  return {"lower", [](Graph& graph, PassContext& /*context*/) { OpenComposites(graph); }};
}

}  // namespace opf
