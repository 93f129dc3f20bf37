#include "passes/rewrite/rewriter.h"

#include <algorithm>

#include "support/error.h"
#include "support/interrupt.h"

namespace opf {
namespace {

// Without a bound, a chain that collapses into one node would take time with its square.
constexpr std::ptrdiff_t kMaxAbsorbedOrigins = 32;

// For each op, the rules that are tried on it, in order.
using RulesByOp = std::vector<std::vector<const Rule*>>;

RulesByOp IndexRules(const std::vector<Rule>& rules, const PassOptions& options) {
  RulesByOp index(AllOps().size());
  for (const Rule& rule : rules) {
    if (options.strict && rule.numerics == Numerics::kReorders) continue;
    for (const OpInfo& info : AllOps()) {
      if (rule.roots.empty() || std::ranges::count(rule.roots, info.op) > 0)
        index[static_cast<size_t>(info.op)].push_back(&rule);
    }
  }
  return index;
}

void Replace(Node& node, const Replacement& replacement, const Rule& rule) {
  for (size_t i = 0; i < node.results.size(); ++i) {
    Value* result = node.results[i].get();
    if (replacement.at(i)->type != result->type) {
      throw InternalError("the rule ", Quoted(rule.name), " turns ", result->type, " from ",
                          Describe(node.origins), " into ", replacement[i]->type);
    }
    Graph::ReplaceUses(result, replacement[i]);
  }
}

bool MayApply(const Rule& rule, const Origins& origins, PassContext& context) {
  // The unfused baseline folds constants too, so that is no decision of the fused side.
  const bool is_baseline =
      rule.name == "fold-constants" && !context.options.switches.disabled_rules.contains(rule.name);
  if (!rule.is_required && !is_baseline) return context.Decide(rule.name, origins);
  context.remarks.push_back({Remark::Kind::kRewritten, rule.name, origins});
  return true;
}

// Until they go, the nodes of an unused replacement would count as readers of their operands.
void EraseUnused(Graph& graph, const Node& node, int first_new_id) {
  for (auto after = node.position;
       after != graph.nodes().begin() && std::prev(after)->id >= first_new_id;) {
    const size_t before = graph.nodes().size();
    graph.EraseIfDead(*std::prev(after));
    if (graph.nodes().size() == before) --after;
  }
}

bool ApplyFirstMatch(Graph& graph, Node& node, const RulesByOp& rules, PassContext& context) {
  std::optional<PassOptions> own;
  if (!context.options.switches.in_fp32.patterns.empty()) own = context.options.For(node.origins);
  const PassOptions& options = own ? *own : context.options;
  for (const Rule* tried : rules[static_cast<size_t>(node.op)]) {
    const Rule& rule = *tried;
    const int first_new_id = graph.next_id();
    Rewriter rewriter(graph, node, options);
    const Replacement replacement = rule.apply(rewriter);
    if (!replacement.empty() && MayApply(rule, rewriter.origins(), context)) {
      Replace(node, replacement, rule);
      return true;
    }
    EraseUnused(graph, node, first_new_id);
    if (!rewriter.declined().empty()) {
      context.remarks.push_back(
          {Remark::Kind::kDeclined, rule.name, rewriter.origins(), rewriter.declined()});
    }
  }
  return false;
}

// Visits nodes in order, and the new ones at once, so that a chain collapses in one sweep.
bool Sweep(Graph& graph, const RulesByOp& rules, PassContext& context) {
  bool changed = false;
  for (auto next = graph.nodes().begin(); next->op != Op::kReturn;) {
    ThrowIfInterrupted();
    Node& node = *next++;
    const int first_new_id = graph.next_id();
    if (node.op == Op::kInput || !ApplyFirstMatch(graph, node, rules, context)) continue;
    changed = true;
    graph.EraseIfDead(node);
    while (next != graph.nodes().begin() && std::prev(next)->id >= first_new_id) --next;
  }
  graph.EraseDeadNodes();
  return changed;
}

}  // namespace

void Rewriter::Absorb(const Value* value) {
  Merge(origins_, value->producer->origins);
  if (std::ssize(origins_) > kMaxAbsorbedOrigins) {
    origins_.erase(origins_.begin() + kMaxAbsorbedOrigins / 2,
                   origins_.end() - kMaxAbsorbedOrigins / 2);
  }
  set_origins(origins_);
}

Replacement Rewriter::Decline(std::string reason) {
  declined_ = std::move(reason);
  return {};
}

void Rewrite(Graph& graph, const std::vector<Rule>& rules, PassContext& context) {
  for (const Rule& rule : rules) {
    context.offered_rules.insert(rule.name);
    if (rule.is_required && context.options.switches.disabled_rules.contains(rule.name)) {
      throw InvalidInput("disable-rule: ", Quoted(rule.name),
                         " cannot be turned off, because kernels need the form that it gives");
    }
  }
  // Only the last sweep's refusals still stand.
  const auto is_outdated = [&](const Remark& remark) {
    return remark.kind == Remark::Kind::kDeclined &&
           std::ranges::count(rules, remark.rule, &Rule::name) > 0;
  };
  const RulesByOp index = IndexRules(rules, context.options);
  do {
    std::erase_if(context.remarks, is_outdated);
  } while (Sweep(graph, index, context));
}

Pass RewritePass(std::string name, std::vector<Rule> rules) {
  return {std::move(name), [rules = std::move(rules)](Graph& graph, PassContext& context) {
            Rewrite(graph, rules, context);
          }};
}

}  // namespace opf
