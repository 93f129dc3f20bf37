#include "diagnostics/reports/page.h"
#include "diagnostics/reports/plan_json.h"
#include "diagnostics/reports/reports.h"

namespace opf {
namespace {

Json SideJson(const Comparison::Side& side) {
  return {{"time_us", OrNull(side.time_us)},
          {"kernels", side.kernels},
          {"host_steps", 0},
          {"bytes", side.bytes},
          {"flops", side.flops},
          {"error", side.error}};
}

Json DeviationJson(const Deviation& deviation) {
  return {{"error", deviation.error}, {"largest_error", deviation.largest}};
}

Json OutputJson(const Comparison::Output& output) {
  const Judgement& judged = output.judgement;
  Json json = {{"name", output.name},
               {"verdict", Name(judged.verdict)},
               {"reason", judged.reason},
               {"floor", judged.tolerance},
               {"unfused", DeviationJson(judged.unfused)},
               {"fused", DeviationJson(judged.fused)},
               {"not_finite", judged.not_finite},
               {"near_discontinuity", judged.near_discontinuity}};
  if (const auto& agreement = output.agreement) {
    json["expected"] = DeviationJson(agreement->distance);
    json["expected"].update({{"tolerance", agreement->tolerance}, {"agrees", agreement->holds}});
  }
  return json;
}

Json OverflowsJson(const std::vector<Overflow>& overflows) {
  if (overflows.empty()) return nullptr;
  Json json = {{"values", Json::array()}, {"mend", Json::array()}};
  std::set<std::string> kept;
  for (const Overflow& overflow : overflows) {
    json["values"].push_back({{"name", overflow.value},
                              {"nodes", Names(overflow.source)},
                              {"largest", overflow.largest},
                              {"read_by", overflow.matmuls[0]}});
    for (const std::string& matmul : overflow.matmuls) {
      if (kept.insert(matmul).second)
        json["mend"].insert(json["mend"].end(), {"--keep-fp32", matmul});
    }
  }
  return json;
}

std::string_view CauseName(Bisection::Cause cause) {
  using enum Bisection::Cause;
  if (cause == kDecision) return "decision";
  if (cause == kTuning) return "tuning";
  return cause == kNoDecision ? "no_decision" : "expectation";
}

Json BisectionJson(const Bisection& bisection) {
  Json json = {{"cause", CauseName(bisection.cause)},
               {"decisions", bisection.decisions},
               {"culprit", nullptr},
               {"mend", bisection.workaround},
               {"reproducer", nullptr}};
  if (bisection.culprit) json["culprit"] = RemarkJson(*bisection.culprit, {.positions = true});
  if (const auto& reproducer = bisection.reproducer) {
    json["reproducer"] = {{"model", reproducer->model.string()},
                          {"flags", reproducer->flags},
                          {"nodes", Names(reproducer->nodes)}};
  }
  return json;
}

Json FidelityJson(const Fidelity& fidelity) {
  return {{"cosine", fidelity.is_float
                         ? Json{{"min", fidelity.least_cosine}, {"mean", fidelity.mean_cosine}}
                         : Json()},
          {"top_1", OrNull(fidelity.top_1)},
          {"top_k", OrNull(fidelity.top_k)},
          {"error", fidelity.errors},
          {"not_finite", fidelity.wrong_kind}};
}

Json ThresholdsJson(const Thresholds& thresholds) {
  return {{"min_cosine", OrNull(thresholds.min_cosine)},
          {"min_top_1", OrNull(thresholds.min_top_1)},
          {"min_top_k", OrNull(thresholds.min_top_k)},
          {"max_error", thresholds.max_errors}};
}

Json LayerErrorsJson(const std::optional<LayerErrors>& found) {
  Json json = {{"first_difference", nullptr},
               {"largest_rise", nullptr},
               {"layer_tolerance", nullptr},
               {"layers", nullptr}};
  if (!found) return json;
  Json layers = Json::array();
  for (const auto& [tensor, node, error, cosine] : found->layers) {
    layers.push_back({{"tensor", tensor},
                      {"node", node->name},
                      {"operator", node->op_type},
                      {"position", node->position},
                      {"error", error},
                      {"cosine", cosine}});
  }
  if (found->first_difference) json["first_difference"] = layers[*found->first_difference];
  if (found->largest_rise) json["largest_rise"] = layers[*found->largest_rise];
  json["layer_tolerance"] = found->tolerance;
  json["layers"] = std::move(layers);
  return json;
}

std::string_view RelationName(Relation relation) {
  if (relation == Relation::kQuantized) return "quantized";
  return relation == Relation::kConverted ? "converted" : "same_types";
}

Json AgainstJson(const Comparison& comparison, const Expectations& wanted) {
  if (!comparison.trial) return nullptr;
  const SampleTrial& trial = *comparison.trial;
  Json json = {
      {"model", wanted.model.string()},
      {"relation", RelationName(trial.second->relation())},
      {"samples", trial.samples},
      {"worst_sample", trial.worst_path.empty() ? Json() : Json(trial.worst_path.string())},
      {"k", wanted.top_k},
      {"thresholds", trial.thresholds ? ThresholdsJson(*trial.thresholds) : Json()},
      {"explains_mismatch", comparison.is_fault_of_files},
      {"outputs", Json::array()}};
  for (size_t i = 0; i < trial.outputs.size(); ++i)
    json["outputs"]
        .emplace_back(Json{{"name", comparison.outputs[i].name}})
        .update(FidelityJson(trial.outputs[i]));
  json.update(LayerErrorsJson(comparison.layers));
  return json;
}

}  // namespace

std::string CompareReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs) {
  Page page(model, options);
  const Comparison comparison = Compare(model, options, inputs);
  Json outputs = Json::array();
  for (const Comparison::Output& output : comparison.outputs) outputs.push_back(OutputJson(output));
  const Json json = {
      {"device", comparison.device},
      {"precision", comparison.precision},
      {"passed", comparison.verdict == Verdict::kPassed},
      {"verdict", Name(comparison.verdict)},
      {"compile_s", comparison.compile_seconds},
      {"unfused", SideJson(comparison.unfused)},
      {"fused", SideJson(comparison.fused)},
      {"unfused_split_us", OrNull(comparison.unfused_split_us)},
      {"outputs", outputs},
      {"against", AgainstJson(comparison, options.expected)},
      {"overflow", OverflowsJson(comparison.overflows)},
      {"bisect", comparison.bisection ? BisectionJson(*comparison.bisection) : Json()}};
  page.Write("compare", json, comparison.trial ? ViewsOf(comparison.trial->worst) : inputs,
             comparison.plan, comparison.remarks, comparison.target);
  return Dump(json);
}

}  // namespace opf
