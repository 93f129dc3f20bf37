#include "passes/rewrite/simplify.h"

#include "passes/file/file_rules.h"
#include "passes/rewrite/merge_duplicates.h"
#include "passes/rules/rules.h"

namespace opf {

std::vector<Rule> AfterFolding(std::initializer_list<std::vector<Rule>> families) {
  std::vector<Rule> rules = {FoldConstantsRule()};
  for (const std::vector<Rule>& family : families)
    rules.insert(rules.end(), family.begin(), family.end());
  return rules;
}

void Simplify(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kForPlan =
      AfterFolding({IdentityRules(),
                    MatMulRules(),
                    {PadIntoConvRule(), AffineIntoConvRule()},
                    ActivationRules(),
                    {BoundedSoftmaxRule(), SumThroughLayerRule(), SumThroughNormRule(),
                     MonotoneAfterExtremeRule()}});
  // A formula is raised before a layer can take one of its constants.
  static const std::vector<Rule> kForFile =
      AfterFolding({IdentityRules(),
                    ActivationRules(),
                    {RaiseFormulaRule()},
                    RaiseAttentionRules(),
                    ViewRules(),
                    MatMulRules(),
                    LayerRules(),
                    {OpenSumRule(), MonotoneAfterExtremeRule()}});
  const bool is_file = context.options.portable;
  MergeDuplicates(graph, context);
  do {
    Rewrite(graph, is_file ? kForFile : kForPlan, context);
  } while (MergeDuplicates(graph, context) || (is_file && FlattenRows(graph, context)));
}

Pass MergeLayersPass() { return RewritePass("merge-layers", LayerRulesForPlan()); }

Pass FoldPass() { return RewritePass("fold", {FoldConstantsRule()}); }

Pass SimplifyPass() { return {"simplify", Simplify}; }

}  // namespace opf
