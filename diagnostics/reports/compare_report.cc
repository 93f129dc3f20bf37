#include "diagnostics/reports/page.h"
#include "diagnostics/reports/plan_json.h"
#include "diagnostics/reports/reports.h"

namespace opf {
namespace {

Json SideJson(const Comparison::Side& side) {
  return {{"time_us", side.time_us ? Json(*side.time_us) : Json()},
          {"kernels", side.kernels},
          {"host_steps", side.host_steps},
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

}  // namespace

std::string CompareReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs) {
  Page page(model, options, inputs);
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
      {"unfused_split_us",
       comparison.unfused_split_us ? Json(*comparison.unfused_split_us) : Json()},
      {"outputs", outputs},
      {"overflow", OverflowsJson(comparison.overflows)},
      {"bisect", comparison.bisection ? BisectionJson(*comparison.bisection) : Json()}};
  page.Write("compare", json, comparison.plan, comparison.remarks, comparison.target);
  return Dump(json);
}

}  // namespace opf
