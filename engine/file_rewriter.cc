#include "engine/file_rewriter.h"

#include <algorithm>

#include "frontend/export/bodies.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

constexpr std::string_view kRewriteBodies = "rewrite-bodies";

bool IsRewrite(const Remark& remark) { return remark.kind == Remark::Kind::kRewritten; }

void RewriteWithBodies(const SourceModel& model, Graph& graph, const std::vector<Pass>& passes,
                       SharedWeights shared, PassContext& context) {
  RunPasses(passes, graph, context);
  if (!HasBodies(graph) || context.options.switches.disabled_rules.contains(kRewriteBodies)) return;
  // Apart from the context's, as rewriting a graph again withdraws the refusals there.
  std::vector<Remark> in_bodies;
  const std::vector<Pass> simplify = {SimplifyPass()};
  const std::vector<Pass>* for_bodies = &passes;
  const auto rewrite = [&](const SourceModel& body, Graph& inner) {
    PassContext own{.options = context.options, .decisions = context.decisions};
    RewriteWithBodies(body, inner, *for_bodies, shared, own);
    context.decisions = own.decisions;
    std::ranges::move(own.remarks, std::back_inserter(in_bodies));
  };
  // What the bodies no longer read may let the graph change, and that the bodies again.
  for (int64_t rewrites = -1; rewrites != std::ranges::count_if(context.remarks, IsRewrite);) {
    rewrites = std::ranges::count_if(context.remarks, IsRewrite);
    std::erase_if(in_bodies, std::not_fn(IsRewrite));
    for (auto& [origins, reason] : RewriteBodies(graph, model, shared, rewrite)) {
      in_bodies.push_back({Remark::Kind::kDeclined, std::string(kRewriteBodies), std::move(origins),
                           std::move(reason)});
    }
    RunPasses(simplify, graph, context);
    for_bodies = &simplify;
  }
  std::ranges::move(in_bodies, std::back_inserter(context.remarks));
}

}  // namespace

Imported RewriteForFile(const SourceModel& model, const Bindings& pinned,
                        const std::vector<Pass>& passes, PassContext& context) {
  context.offered_rules.emplace(kRewriteBodies);
  const auto rewritten = [&](SharedWeights shared, PassContext& own) {
    Imported imported = ImportForFile(model, pinned);
    RewriteWithBodies(model, imported.graph, passes, shared, own);
    return imported;
  };
  PassContext second_try = context;
  Imported changed = rewritten(SharedWeights::kMayChange, context);
  const auto outgrows = [&](int64_t bytes) {
    constexpr int64_t kFreeShare = 100;
    return StoredBytes(changed.graph) > bytes + bytes / kFreeShare;
  };
  if (!HasBodies(changed.graph) || !outgrows(StoredBytes(model))) return changed;
  Imported kept = rewritten(SharedWeights::kStay, second_try);
  if (!outgrows(StoredBytes(kept.graph))) return changed;
  context = std::move(second_try);
  return kept;
}

}  // namespace opf
