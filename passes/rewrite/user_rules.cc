#include <algorithm>

#include "frontend/import/text_rules.h"
#include "passes/rewrite/simplify.h"
#include "support/error.h"

namespace opf {
namespace {

Replacement ApplyTextRule(Rewriter& r, const TextRule& rule, int first_new_id) {
  const std::optional<TextMatch> match = Match(rule, r.node(), first_new_id);
  if (!match) return {};
  const auto is_matched = [&](const Node* node) {
    return std::ranges::count(match->nodes, node) > 0;
  };
  for (const Node* node : match->nodes) r.Absorb(node->result());
  for (const Node* node : std::span(match->nodes).subspan(1)) {
    if (!std::ranges::all_of(node->result()->users, is_matched))
      return r.Decline(absl::StrCat(Quoted(node->result()->name), " is read elsewhere too"));
  }
  try {
    Value* result = match->replace(r, r.options().portable ? r.options().opset : 0);
    if (result->type == r.root()->type) return result;
    return r.Decline(
        absl::StrCat("the replacement gives ", result->type, ", the pattern ", r.root()->type));
  } catch (const Error& error) {
    return r.Decline(absl::StrCat("the replacement does not fit: ", error.what()));
  }
}

}  // namespace

Pass UserRulesPass() {
  return {"user-rules", [](Graph& graph, PassContext& context) {
            // What a replacement adds is not searched again, so no set of rules runs forever.
            const int first_new_id = graph.next_id();
            std::vector<Rule> rules;
            rules.reserve(context.options.user_rules.size());
            for (const std::shared_ptr<const TextRule>& rule : context.options.user_rules) {
              rules.push_back({NameOf(*rule), {}, [rule, first_new_id](Rewriter& r) {
                                 return ApplyTextRule(r, *rule, first_new_id);
                               }});
            }
            if (!rules.empty()) Rewrite(graph, rules, context);
          }};
}

}  // namespace opf
