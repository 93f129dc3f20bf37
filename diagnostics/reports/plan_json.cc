#include "diagnostics/reports/plan_json.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "codegen/forecast.h"
#include "diagnostics/reports/layer_names.h"

namespace opf {
namespace {

void AddNodes(const Origins& origins, Details details, Json& json) {
  const auto add = [&](const char* key, auto field) {
    Json& list = json[key] = Json::array();
    for (const auto& origin : origins) list.emplace_back(std::invoke(field, *origin));
  };
  json["nodes"] = Names(origins);
  add("operators", &Origin::op_type);
  if (details.positions) add("positions", &Origin::position);
}

// Equal for the kernels that play one part in repeated layers.
std::string LikenessOf(const Launch& launch) {
  const auto* kernel = std::get_if<KernelCall>(&launch.candidates.front());
  std::string key = absl::StrCat(Describe(launch.candidates.front()), " ", launch.cost.bytes, " ",
                                 kernel != nullptr ? kernel->source : "");
  // Nodes that all layers share lie before one layer's own, and behind another's.
  std::multiset<std::string> op_types;
  for (const auto& origin : launch.nodes()) op_types.insert(origin->op_type);
  for (const std::string& op_type : op_types) absl::StrAppend(&key, " ", op_type);
  return key;
}

void NameLayers(const std::vector<const Launch*>& launches, Json& list) {
  std::map<size_t, std::vector<size_t>> groups;
  for (size_t i = 0; i < launches.size(); ++i) groups[list[i]["like"]].push_back(i);
  for (const auto& [first, alike] : groups) {
    std::vector<std::string> layers;
    for (const size_t i : alike) layers.push_back(LayerOf(*launches[i]));
    layers = FoldNumbers(layers);
    for (size_t i = 0; i < alike.size(); ++i) list[alike[i]]["layer"] = layers[i];
  }
}

Json LaunchesJson(const std::vector<const Launch*>& launches, Details details) {
  Json list = Json::array();
  absl::flat_hash_map<std::string, size_t> first_alike;
  for (const Launch* launch : launches) {
    const size_t number = list.size() + 1;
    Json& json = list.emplace_back(
        Json{{"number", number},
             {"like", first_alike.try_emplace(LikenessOf(*launch), number).first->second},
             {"name", launch->name()},
             {"emitter", Name(launch->emitter)}});
    AddNodes(launch->nodes(), details, json);
    if (const auto* kernel = std::get_if<KernelCall>(&launch->candidates.front())) {
      json["splits_fp32"] = kernel->splits_fp32;
      json["guards"] = Json::array();
      for (const Guard& guard : kernel->guards) json["guards"].push_back(ToString(guard));
      if (details.sources) json["source"] = kernel->source;
    }
    json["detail"] = Describe(launch->candidates.front());
    if (launch->repeats != 1) json["repeats"] = launch->repeats;
    json["bytes"] = launch->cost.bytes;
    json["flops"] = launch->cost.flops;
    json["estimated_us"] = json["predicted_us"] = launch->cost.time_us;
  }
  NameLayers(launches, list);
  return list;
}

}  // namespace

Json RemarkJson(const Remark& remark, Details details) {
  // An ordered object copies all its values whenever it grows.
  constexpr size_t kMostKeys = 7;
  Json json = Json::object();
  json.get_ref<Json::object_t&>().reserve(kMostKeys);
  json["rule"] = remark.rule;
  if (remark.decision > 0) json["decision"] = remark.decision;
  AddNodes(remark.origins, details, json);
  if (!remark.reason.empty()) json["reason"] = remark.reason;
  if (!remark.advice.empty()) json["advice"] = remark.advice;
  return json;
}

Json RemarksJson(const std::vector<Remark>& remarks, std::initializer_list<Remark::Kind> kinds,
                 Details details) {
  Json list = Json::array();
  for (const Remark& remark : remarks) {
    if (std::ranges::count(kinds, remark.kind) > 0) list.push_back(RemarkJson(remark, details));
  }
  return list;
}

Json StepsJson(const Plan& plan, const DeviceDescription& device, Details details) {
  std::vector<const Launch*> prepared;
  prepared.reserve(plan.preparation.size());
  for (const Launch& launch : plan.preparation) prepared.push_back(&launch);
  Json json = {{"kernels", LaunchesJson(plan.launches(), details)},
               {"prepared", LaunchesJson(prepared, details)},
               {"host_steps", Json::array()},
               {"loops", Json::array()}};
  for (size_t i = 0; const double us : ForecastUs(plan, device))
    json["kernels"][i++]["predicted_us"] = us;
  size_t launches = 0;
  std::vector<size_t> open_loops;
  for (const Step& step : plan.steps) {
    if (const auto* segment = std::get_if<Segment>(&step)) launches += segment->launches.size();
    if (const auto* edge = std::get_if<LoopEdge>(&step); edge != nullptr && edge->is_end()) {
      json["loops"][open_loops.back()]["last_kernel"] = launches;
      open_loops.pop_back();
    } else if (edge != nullptr) {
      open_loops.push_back(json["loops"].size());
      AddNodes(
          edge->origins, details,
          json["loops"].emplace_back(Json{{"trips", edge->condition ? Json() : Json(edge->trips)},
                                          {"first_kernel", launches + 1}}));
    }
  }
  return json;
}

Json DecisionsJson(const std::vector<Remark>& remarks, Details details) {
  using enum Remark::Kind;
  return {{"rewrites", RemarksJson(remarks, {kRewritten}, details)},
          {"fusions", RemarksJson(remarks, {kFused}, details)},
          {"refused", RemarksJson(remarks, {kDeclined, kRefused}, details)}};
}

Json CeilingsJson(const DeviceDescription& device) {
  const auto tera = [&](DType operands, bool tf32) {
    return device.matmul_flops_per_us(operands, tf32) / 1e6;
  };
  return {{"memory_tb_per_s", device.bytes_per_us / 1e6},
          {"tflop_per_s",
           {{"fp16", tera(DType::kF16, false)},
            {"tf32", tera(DType::kF32, true)},
            {"fp32", tera(DType::kF32, false)}}}};
}

}  // namespace opf
