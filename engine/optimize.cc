#include "engine/optimize.h"

#include "frontend/import/text_rules.h"
#include "frontend/model/cut.h"
#include "passes/file/grouping.h"
#include "passes/rewrite/simplify.h"
#include "support/error.h"

namespace opf {

Optimized Optimize(const SourceModel& model, const Options& options, const Path& path) {
  if (!options.cut.from.empty() || !options.cut.to.empty()) {
    Options whole = options;
    whole.cut = {};
    return Optimize(*Cut(model, options.cut.from, options.cut.to), whole, path);
  }
  if (options.passes.precision != Precision::kModel) {
    throw InvalidInput("an optimized file keeps the model's types, so it takes no precision");
  }
  const int opset = options.passes.opset;
  if (opset != 0 && opset != model.opset() && model.opset() != 0)
    return Optimize(*model.WithOpset(opset), options, path);
  std::map<std::string, int64_t> imports;
  for (const auto& rule : options.passes.user_rules) {
    CheckFitsOpset(*rule, model.opset());
    imports.merge(ImportsOf(*rule));
  }
  CheckNodeNames(options.passes.switches, model.nodes());
  Imported imported = ImportForFile(model, options.pinned);
  PassContext context{options.passes};
  context.options.portable = true;
  context.options.opset = model.opset();
  std::vector<Pass> passes = {UserRulesPass(), SimplifyPass()};
  passes.insert(passes.end(), options.extra_passes.begin(), options.extra_passes.end());
  if (!options.inline_functions) passes.push_back(GroupPass());
  RunPasses(passes, imported.graph, context);
  CheckRuleNames(options.passes.switches, context.offered_rules);
  return {Export(imported, model, path, imports), std::move(context.remarks)};
}

}  // namespace opf
