#include "passes/pass.h"

#include <algorithm>

#include "frontend/import/runnable.h"
#include "ir/graph/verifier.h"
#include "codegen/attention/lowering.h"
#include "passes/layout/channels_last.h"
#include "passes/fusion/early_fusion.h"
#include "passes/rewrite/merge_duplicates.h"
#include "codegen/matmul/sections.h"
#include "passes/rules/rules.h"
#include "codegen/matmul/siblings.h"
#include "passes/rewrite/simplify.h"
#include "codegen/conv/schedule.h"
#include "codegen/conv/plane_reductions.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "support/option_spelling.h"

namespace opf {
namespace {

void OpenComposites(Graph& graph, PassContext& /*context*/) {
  ExpectSupportedNodes(graph);
  for (auto next = graph.nodes().begin(); next != graph.nodes().end();) {
    Node& node = *next++;
    if (node.op != Op::kComposite) continue;
    Builder builder(graph, node, node.origins);
    const std::vector<Expr> results = builder.Inline(*node.attributes.body, node.operands);
    for (size_t i = 0; i < results.size(); ++i)
      Graph::ReplaceUses(node.results[i].get(), results[i]);
  }
  graph.EraseDeadNodes();
}

// A plan cannot do without the legalizing rules, but for those that only make it faster.
std::vector<Rule> Required(std::vector<Rule> rules) {
  const std::set<std::string_view> choices = {"product-as-mul", "product-as-tiles",
                                              "reduce-in-tiles", "depthwise-channels-last"};
  for (Rule& rule : rules) rule.is_required = !choices.contains(rule.name);
  return rules;
}

void TileConvolutions(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules = {FoldConstantsRule(), ConvAsTilesRule()};
  // A library would need its images transposed back.
  const bool lays_out = context.options.fuse &&
                        context.options.PicksTiles({}, context.options.device.capability == 90);
  if (lays_out && PutChannelsLast(graph, context)) Simplify(graph, context);
  Rewrite(graph, kRules, context);
  if (const int decisions = context.decisions; lays_out) {
    Rewrite(graph, {PatchesAsProductRule()}, context);
    if (context.decisions > decisions) Simplify(graph, context);
  }
  if (std::ranges::none_of(graph.nodes(), IsTileConv)) return;
  // An epilogue can then store what a matmul reads.
  Rewrite(graph, Required({NarrowProductRule()}), context);
  if (context.options.fuse) HoistTotals(graph, context);
  FuseConvolutions(graph, context);
  // The totals that no convolution took become what they were.
  OpenComposites(graph, context);
  if (context.options.fuse) Simplify(graph, context);
}

void Legalize(Graph& graph, PassContext& context) {
  static const std::vector<Rule> kRules =
      AfterFolding({Required(LegalizingRules()), Required(ConvLegalizingRules())});
  if (context.options.fuse) {
    JoinProducts(graph, context);
    JoinSections(graph, context);
    // Attention can then store what a matmul reads.
    Rewrite(graph, Required({NarrowProductRule()}), context);
    FuseAttention(graph, context);
  }
  Rewrite(graph, kRules, context);
  // Products that share an operand split it once.
  if (context.options.fuse) MergeDuplicates(graph, context);
}

}  // namespace

PassOptions PassOptions::For(const Origins& products) const {
  PassOptions own = *this;
  if (switches.in_fp32.IncludesAny(products)) own.precision = Precision::kModel;
  return own;
}

DType PassOptions::Narrowed(DType operands) const {
  if (operands != DType::kF32) return operands;
  if (precision == Precision::kFp16) return DType::kF16;
  return precision == Precision::kBf16 ? DType::kBF16 : operands;
}

bool PassOptions::PicksTiles(const Node& product, bool is_predicted_faster) const {
  if (device.capability < 80 || switches.disabled_emitters.contains("tile")) return false;
  if (switches.disabled_emitters.contains("library")) return true;
  if (products != Products::kAuto) return products == Products::kGenerated;
  const bool is_overruled = std::ranges::any_of(
      product.origins, [&](const auto& origin) { return overruled.contains(origin->position); });
  return (fuse && is_predicted_faster) != is_overruled;
}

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

Pass FoldPass() { return RewritePass("fold", {FoldConstantsRule()}); }

Pass LowerPass() { return {"lower", OpenComposites}; }

Pass TileConvolutionsPass() { return {"tile-convolutions", TileConvolutions}; }

Pass LegalizePass() { return {"legalize", Legalize}; }

}  // namespace opf
