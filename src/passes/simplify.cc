#include "passes/simplify.h"

#include "passes/merge_duplicates.h"
#include "passes/rules/rules.h"

namespace opf {

std::vector<Rule> AfterFolding(std::initializer_list<std::vector<Rule>> families) {
  std::vector<Rule> rules = {FoldConstantsRule()};
  for (const std::vector<Rule>& family : families)
    rules.insert(rules.end(), family.begin(), family.end());
  return rules;
}

void Simplify(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules =
      AfterFolding({IdentityRules(), ProductRules(), ConvRules(), ActivationRules()});
  MergeDuplicates(graph, context);
  do {
    Rewrite(graph, kRules, context);
  } while (MergeDuplicates(graph, context));
}

Pass SimplifyPass() { return {"simplify", Simplify}; }

}  // namespace opf
