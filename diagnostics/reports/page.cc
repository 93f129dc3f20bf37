#include "diagnostics/reports/page.h"

#include <algorithm>

#include "absl/strings/str_replace.h"
#include "diagnostics/page/files.h"
#include "diagnostics/reports/plan_json.h"
#include "engine/inputs/read_files.h"
#include "frontend/export/excerpt.h"
#include "frontend/model/own_files.h"
#include "support/pending_file.h"

namespace opf {
namespace {

// Each ONNX node, with the nodes and the model's inputs that it reads.
Json ModelJson(const SourceModel& model, const Graph& imported) {
  const std::map<std::string, int> writers = WritersIn(model);
  std::map<std::string, size_t> ports;
  Json json = {{"nodes", Json::array()}, {"inputs", Json::array()}, {"outputs", Json::array()}};
  for (const Value* input : imported.inputs()) {
    ports.emplace(input->name, ports.size());
    json["inputs"].push_back({{"name", input->name}, {"type", input->type.ToString()}});
  }
  const auto sources = [&](const std::vector<std::string>& names) {
    std::set<int> nodes;
    std::set<size_t> inputs;
    for (const std::string& name : names) {
      if (writers.contains(name)) nodes.insert(writers.at(name));
      if (ports.contains(name)) inputs.insert(ports.at(name));
    }
    return Json{{"from", nodes}, {"inputs", inputs}};
  };
  for (const auto& node : model.nodes()) {
    json["nodes"]
        .emplace_back(Json{{"name", node->name}, {"operator", node->op_type}})
        .update(sources(NamesReadBy(*node)));
  }
  for (const Node& node : imported.nodes()) {
    for (const Value* result : node.result_values()) {
      if (const auto writer = writers.find(result->name); writer != writers.end())
        json["nodes"][writer->second]["types"].push_back(result->type.ToString());
    }
  }
  for (size_t i = 0; const Port& port : model.outputs()) {
    const std::string type = imported.outputs()[i++]->type.ToString();
    json["outputs"]
        .emplace_back(Json{{"name", port.name}, {"type", type}})
        .update(sources({port.name}));
  }
  return json;
}

using Writers = std::map<int, std::set<size_t>>;

// A part that no step wrote is read from the buffer around it.
int WrittenOrWhole(const Plan& plan, int buffer, Writers& writers) {
  while (writers[buffer].empty() && plan.buffers[buffer].kind == Buffer::Kind::kPart)
    buffer = plan.buffers[buffer].place.whole;
  return buffer;
}

// The plan's kernels in their order, with the kernels and the inputs that each reads
// and the outputs that it writes.
Json FlowJson(const Plan& plan) {
  Json flow = Json::array();
  Writers writers;
  const auto add = [&](const Launch& step) {
    std::set<size_t> from;
    std::set<int> inputs;
    std::set<int> outputs;
    for (const int buffer : step.inputs) {
      const int read = WrittenOrWhole(plan, buffer, writers);
      from.insert(writers[read].begin(), writers[read].end());
      if (plan.buffers[read].kind == Buffer::Kind::kInput) inputs.insert(plan.buffers[read].port);
    }
    for (const int buffer : step.outputs) {
      const int whole = plan.PlaceOf(buffer).whole;
      for (const int written : {buffer, whole}) writers[written].insert(flow.size());
      if (plan.buffers[whole].kind == Buffer::Kind::kOutput)
        outputs.insert(plan.buffers[whole].port);
    }
    flow.push_back({{"from", from}, {"inputs", inputs}, {"outputs", outputs}});
  };
  for (const Step& step : plan.steps) {
    if (const auto* segment = std::get_if<Segment>(&step)) {
      for (const Launch& launch : segment->launches) add(launch);
    } else {
      for (const LoopEdge::Copy& copy : std::get<LoopEdge>(step).copies)
        writers[copy.to].insert(writers[copy.from].begin(), writers[copy.from].end());
    }
  }
  return flow;
}

void DropRepeatedSources(Json& kernels) {
  for (Json& kernel : kernels) {
    if (kernel["like"] != kernel["number"]) kernel.erase("source");
  }
}

std::string JoinedPageFiles(std::initializer_list<std::string_view> names) {
  std::string text;
  for (const std::string_view name : names)
    absl::StrAppend(&text, std::ranges::find(PageFiles(), name, &PageFile::name)->text, "\n");
  return text;
}

}  // namespace

Page::Page(const SourceModel& model, const Options& options) : model_(model), options_(options) {
  if (options.report.empty()) return;
  CheckOutputs({options.report}, model, options);
  CheckWritable(options.report);
}

void Page::Write(std::string_view command, const Json& report,
                 const std::vector<TensorView>& inputs, const Plan& plan,
                 const std::vector<Remark>& remarks, const DeviceDescription& target) {
  if (options_.report.empty()) return;
  Json data = {{"command", command},
               {"title", model_.path() ? model_.path()->filename().string() : "model"},
               {"target", target.name},
               {"ceilings", CeilingsJson(target)},
               {"launch_us", target.rates().launch_us},
               {"report", report},
               {"model", ModelJson(model_, ImportFor(model_, options_, inputs))},
               {"flow", FlowJson(plan)}};
  data.update(StepsJson(plan, target, {.sources = true, .positions = true}));
  data.update(DecisionsJson(remarks, {.positions = true}));
  DropRepeatedSources(data["kernels"]);
  data.erase("prepared");
  // Without a "<", no name from the model can end the element that holds the data.
  const std::string inert = absl::StrReplaceAll(Dump(data), {{"<", "\\u003c"}});
  const std::string script =
      JoinedPageFiles({"dagre.js", "elements.js", "plan.js", "graphs.js", "graph_view.js",
                       "charts.js", "studies.js", "details.js", "main.js"});
  const std::string page = absl::StrReplaceAll(
      JoinedPageFiles({"page.html"}),
      {{"@STYLE@", JoinedPageFiles({"page.css"})}, {"@DATA@", inert}, {"@SCRIPT@", script}});
  WriteFile(options_.report, page, Readers::Of(FilesOf(model_)));
}

}  // namespace opf
