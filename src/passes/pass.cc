#include "passes/pass.h"

#include "ir/error.h"
#include "ir/verifier.h"
#include "passes/gated_products.h"
#include "passes/merge_duplicates.h"
#include "passes/rules/rules.h"

namespace opf {
namespace {

void OpenComposites(Graph& graph, PassContext& /*context*/) {
  for (auto next = graph.nodes().begin(); next != graph.nodes().end();) {
    Node& node = *next++;
    if (node.op == Op::kOpaque)
      throw Unsupported(Describe(node.origins), ": ", node.attributes.text);
    if (node.op != Op::kComposite) continue;
    Builder builder(graph, node, node.origins);
    const std::vector<Expr> results = builder.Inline(*node.attributes.body, node.operands);
    for (size_t i = 0; i < results.size(); ++i)
      Graph::ReplaceUses(node.results[i].get(), results[i]);
  }
  graph.EraseDeadNodes();
}

std::vector<Rule> AfterFolding(std::initializer_list<std::vector<Rule>> families) {
  std::vector<Rule> rules = {FoldConstantsRule()};
  for (const std::vector<Rule>& family : families)
    rules.insert(rules.end(), family.begin(), family.end());
  return rules;
}

void Simplify(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules = AfterFolding({IdentityRules(), ProductRules()});
  MergeDuplicates(graph, context);
  do {
    Rewrite(graph, kRules, context);
  } while (MergeDuplicates(graph, context));
}

void Legalize(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules = AfterFolding({LegalizingRules(), ConvLegalizingRules()});
  if (context.options.fuse) PairGatedProducts(graph, context);
  Rewrite(graph, kRules, context);
  // Products that share an operand split it once.
  if (context.options.fuse) MergeDuplicates(graph, context);
}

}  // namespace

void RunPasses(const std::vector<Pass>& passes, Graph& graph, PassContext& context,
               const PassObserver& observer) {
  for (const Pass& pass : passes) {
    pass.run(graph, context);
    try {
      Verify(graph);
    } catch (const Error& error) {
      throw error.Within("after pass ", Quoted(pass.name));
    }
    if (observer) observer(pass.name, graph);
  }
}

Pass SimplifyPass() { return {"simplify", Simplify}; }

Pass FoldPass() { return RewritePass("fold", {FoldConstantsRule()}); }

Pass LowerPass() { return {"lower", OpenComposites}; }

Pass LegalizePass() { return {"legalize", Legalize}; }

}  // namespace opf
