#include "engine/optimize.h"

#include "engine/file_rewriter.h"
#include "engine/inputs/inputs.h"
#include "engine/inputs/samples.h"
#include "frontend/export/bodies.h"
#include "frontend/import/kept_nodes.h"
#include "frontend/import/text_rules.h"
#include "frontend/model/cut.h"
#include "passes/file/grouping.h"
#include "passes/rewrite/simplify.h"
#include "support/error.h"
#include "support/option_spelling.h"
#include "support/progress.h"

namespace opf {
namespace {

std::optional<DType> TypeToConvertTo(const Options& options) {
  switch (options.passes.precision) {
    case Precision::kFp16: return DType::kF16;
    case Precision::kBf16: return DType::kBF16;
    case Precision::kTf32:
      throw InvalidInput("ONNX has no type tf32, so a file's precision is fp16 or bf16");
    case Precision::kModel: break;
  }
  if (!options.samples.empty()) {
    throw InvalidInput("samples are for measuring ranges, so they need a precision, such as ",
                       SpellOption("precision", "fp16"));
  }
  return std::nullopt;
}

// The part that the options cut out, in the opset that they ask for. Null if that is `model`.
std::shared_ptr<const SourceModel> CutAndUpgraded(const SourceModel& model,
                                                  const Options& options) {
  std::shared_ptr<const SourceModel> changed;
  const auto& [from, to] = options.cut;
  if (!from.empty() || !to.empty()) changed = Cut(model, from, to);
  const int opset = options.passes.opset;
  if (opset == 0 || opset == model.opset() || model.opset() == 0) return changed;
  return (changed ? *changed : model).WithOpset(opset);
}

PassContext FileContext(const SourceModel& model, const Options& options) {
  PassContext context{options.passes};
  context.options.portable = true;
  context.options.opset = model.opset();
  if (std::exchange(context.options.precision, Precision::kModel) == Precision::kModel)
    return context;
  // Merged with another, a node would be kept in fp32 with it, or lose its name.
  Switches& switches = context.options.switches;
  std::ranges::copy(switches.in_fp32.patterns, std::back_inserter(switches.isolated.patterns));
  return context;
}

Measurements MeasureSamples(const SourceModel& model, const std::vector<Path>& samples, DType half,
                            const Options& options) {
  // The sizes that the options fix are the model's own by now.
  const Options plain{.seed = options.seed};
  Measurements measurements;
  Progress progress(options.progress, "measuring ranges", std::ssize(samples));
  for (const Path& sample : samples) {
    try {
      const std::vector<NamedTensor> given = ReadSample(model, sample);
      const std::vector<NamedTensor> inputs = CompleteInputs(model, plain, ViewsOf(given));
      std::vector<Tensor> tensors;
      for (const TensorView& input : MatchPorts(model.inputs(), ViewsOf(inputs), "input"))
        tensors.push_back(input.is_given() ? input.AsTensor() : Tensor());
      Measure(ImportFor(model, plain, ViewsOf(inputs)), tensors, half, measurements);
    } catch (const Error& error) {
      throw error.Within("sample ", Quoted(sample.string()));
    }
    progress.Advance();
  }
  return measurements;
}

Conversion Converted(const SourceModel& rewritten, const std::vector<Path>& samples, DType half,
                     const Options& options) {
  const std::shared_ptr<const SourceModel> model = WithDistinctNames(rewritten);
  ConversionRequest request{.dtype = half, .stays_fp32 = [&](const std::string& node) {
                              return options.passes.switches.in_fp32.Includes({.name = node});
                            }};
  if (!samples.empty()) request.measured = MeasureSamples(*model, samples, half, options);
  return ConvertPrecision(*model, request);
}

bool GainsFromAnotherImport(const Graph& graph, int round) {
  constexpr int kMostRounds = 8;
  // ONNX's inference may know more of a node's results, once its bodies and operands are simpler.
  const auto may_be_inferred = [](const Node& node) {
    return node.op == Op::kOpaque && std::ranges::any_of(node.operands, &Value::constant);
  };
  if (round == 0 && (HasBodies(graph) || std::ranges::any_of(graph.nodes(), may_be_inferred)))
    return true;
  return round < kMostRounds && HasRepeatedKeptNodes(graph);
}

}  // namespace

Optimized Optimize(const SourceModel& whole, const Options& options, const Path& path) {
  const std::optional<DType> half = TypeToConvertTo(options);
  Optimized optimized;
  const Origins nodes = AllNodes(whole);
  for (const auto& node : nodes) ++optimized.operators_before[node->op_type];
  CheckNodeNames(options.passes.switches, nodes);

  std::shared_ptr<const SourceModel> changed = CutAndUpgraded(whole, options);
  const auto model = [&]() -> const SourceModel& { return changed ? *changed : whole; };
  std::vector<Path> samples;
  if (half) CheckConvertible(model());
  if (!options.samples.empty()) samples = ListSamples(model(), options.samples);
  OpsetImports imports;
  for (const auto& rule : options.passes.user_rules) {
    CheckFitsOpset(*rule, model().opset());
    imports.merge(ImportsOf(*rule));
  }

  PassContext context = FileContext(model(), options);
  std::vector<Pass> passes = {UserRulesPass(), SimplifyPass()};
  passes.insert(passes.end(), options.extra_passes.begin(), options.extra_passes.end());
  Imported imported = RewriteForFile(model(), options.pinned, passes, context);
  CheckRuleNames(options.passes.switches, context.offered_rules);
  optimized.remarks = std::exchange(context.remarks, {});
  for (int round = 0; GainsFromAnotherImport(imported.graph, round); ++round) {
    changed = ExportToMemory(imported, model(), imports);
    imported = RewriteForFile(model(), {}, {SimplifyPass()}, context);
    std::ranges::copy_if(
        std::exchange(context.remarks, {}), std::back_inserter(optimized.remarks),
        [](const Remark& remark) { return remark.kind == Remark::Kind::kRewritten; });
  }
  if (half) {
    // Rewrites come first, so that ranges are measured where they will be.
    Conversion conversion =
        Converted(*ExportToMemory(imported, model(), imports), samples, *half, options);
    changed = std::move(conversion.model);
    optimized.conversion = std::move(conversion.summary);
    optimized.samples = std::ssize(samples);
    imported = RewriteForFile(model(), {}, {SimplifyPass()}, context);
  }
  if (!options.inline_functions) RunPasses({GroupPass()}, imported.graph, context);
  optimized.summary = Export(imported, model(), path, imports);
  return optimized;
}

}  // namespace opf
