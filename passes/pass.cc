#include "passes/pass.h"

#include "ir/graph/verifier.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/option_spelling.h"

namespace opf {

std::string PassContext::SwitchedOff(std::string_view rule, const Origins& origins) const {
  const Switches& switches = options.switches;
  if (switches.disabled_rules.contains(rule)) return SpellOption("disable-rule") + " turns it off";
  if (origins.size() > 1 && switches.isolated.IncludesAny(origins))
    return SpellOption("isolate") + " keeps one of these nodes apart";
  if (switches.most_decisions && decisions >= *switches.most_decisions)
    return SpellOption("stop-after") + " allows no more decisions";
  return {};
}

bool PassContext::Decide(std::string_view rule, Origins origins) {
  using enum Remark::Kind;
  Remark remark{.rule = std::string(rule), .reason = SwitchedOff(rule, origins)};
  remark.origins = std::move(origins);
  const bool is_allowed = remark.reason.empty();
  if (rule == kFuseRule) {
    remark.kind = is_allowed ? kFused : kRefused;
  } else {
    remark.kind = is_allowed ? kRewritten : kDeclined;
  }
  if (is_allowed) remark.decision = ++decisions;
  remarks.push_back(std::move(remark));
  return is_allowed;
}

void RunPasses(const std::vector<Pass>& passes, Graph& graph, PassContext& context,
               const PassObserver& observer) {
  for (const Pass& pass : passes) {
    ThrowIfInterrupted();
    pass.run(graph, context);
    try {
      // A run may be waiting for a plan that is not tuned.
      if (context.options.tunes || &pass == &passes.back()) Verify(graph);
    } catch (const Error& error) {
      throw error.Within("after pass ", Quoted(pass.name));
    }
    if (observer) observer(pass.name, graph);
  }
}

}  // namespace opf
