#include "compiler/optimize.h"

#include "ir/error.h"

namespace opf {

Optimized Optimize(const SourceModel& model, const Options& options, const Path& path) {
  if (options.passes.precision != Precision::kModel) {
    throw InvalidInput("an optimized file keeps the model's types, so it takes no precision");
  }
  Graph graph = Import(model, options.pinned).graph;
  PassContext context{options.passes};
  context.options.portable = true;
  std::vector<Pass> passes = {SimplifyPass()};
  passes.insert(passes.end(), options.extra_passes.begin(), options.extra_passes.end());
  if (!options.inline_functions) passes.push_back(GroupPass());
  RunPasses(passes, graph, context);
  return {Export(graph, model, path), std::move(context.remarks)};
}

}  // namespace opf
