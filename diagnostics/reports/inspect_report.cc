#include "diagnostics/reports/inspect_report.h"

#include <algorithm>

#include "engine/inputs/inputs.h"
#include "frontend/outline/survey.h"
#include "support/json.h"

namespace opf {
namespace {

Json PortJson(const Port& port) {
  Json shape = port.type.has_shape ? Json::array() : Json();
  for (const Dim& dim : port.type.shape) {
    const std::string* name = dim.symbol();
    shape.push_back(dim.is_constant() ? Json(dim.constant())
                                      : Json(name != nullptr ? *name : dim.ToString()));
  }
  return {{"name", port.name}, {"dtype", Name(port.type.dtype)}, {"shape", shape}};
}

Json PortsJson(const SourceModel& model, const std::map<std::string, bool>& weight_inputs = {}) {
  Json json = {{"inputs", Json::array()}, {"outputs", Json::array()}};
  for (const Port& port : model.inputs()) {
    const bool is_weight = weight_inputs.contains(port.name);
    if (is_weight && !weight_inputs.at(port.name)) continue;
    json["inputs"].emplace_back(PortJson(port))["has_default"] =
        is_weight || port.default_value.has_value();
  }
  for (const Port& port : model.outputs()) json["outputs"].push_back(PortJson(port));
  return json;
}

// The commonest come first.
Json OperatorsJson(const std::map<std::string, int64_t>& operators) {
  std::vector<std::pair<std::string, int64_t>> counts(operators.begin(), operators.end());
  std::ranges::stable_sort(counts, std::greater(), [](const auto& entry) { return entry.second; });
  Json json = {{"nodes", 0}, {"operators", Json::object()}};
  for (const auto& [name, count] : counts) {
    json["nodes"] = json["nodes"].get<int64_t>() + count;
    json["operators"][name] = count;
  }
  return json;
}

Json WorkJson(const Survey& survey) {
  const bool is_complete = survey.why_incomplete.empty();
  return {{"dims", survey.dims},
          {"assumed", survey.assumed},
          {"flops", survey.work ? Json(survey.work->flops) : Json()},
          {"activation_bytes", survey.work ? Json(survey.work->activation_bytes) : Json()},
          {"complete", is_complete},
          {"reason", is_complete ? Json() : Json(survey.why_incomplete)}};
}

}  // namespace

std::string InspectReport(const ModelOutline& outline, const Options& options) {
  const SourceModel& model = *outline.model;
  const Survey survey =
      SurveyOf(outline, BindInputs(model, options, std::vector<TensorView>(model.inputs().size())));
  Json json = {{"ir_version", outline.ir_version},
               {"producer", outline.producer},
               {"opsets", outline.opsets}};
  json.update(PortsJson(model, outline.weight_inputs));
  json.update(OperatorsJson(outline.operators));
  json["weights"] = Json::object();
  for (const auto& [dtype, stored] : outline.weights) {
    json["weights"][std::string(Name(dtype))] = {
        {"tensors", stored.tensors}, {"elements", stored.elements}, {"bytes", stored.bytes}};
  }
  json["work"] = WorkJson(survey);
  json["unsupported"] = Json::array();
  for (const auto& [reason, nodes] : survey.obstacles)
    json["unsupported"].push_back({{"reason", reason}, {"nodes", nodes}});
  return Dump(json);
}

std::string PortsReport(const SourceModel& model) { return Dump(PortsJson(model)); }

}  // namespace opf
