#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

std::string PortsText(std::string_view title, const Json& ports) {
  std::string text = ports.empty() ? "" : Heading(title);
  for (const Json& port : ports) {
    text += Wrapped(std::format("{}: {}[{}]{}", port["name"].get<std::string>(),
                                port["dtype"].get<std::string>(),
                                port["shape"].is_null() ? "..." : Listed(port["shape"]),
                                port.value("has_default", false) ? ", with a default" : ""),
                    2);
  }
  return text;
}

std::string OperatorsText(const Json& report) {
  constexpr size_t kColumns = 3;
  std::string text = Heading(Counted(report["nodes"], "node"));
  size_t count = 0;
  for (const auto& [name, nodes] : report["operators"].items()) {
    ++count;
    const bool ends_line = count % kColumns == 0 || count == report["operators"].size();
    // A model's own domain is long, and the end of the name tells more.
    const std::string shown =
        Elided(name.size() > 26 ? name.substr(name.rfind('.') + 1) : name, 26);
    text += std::format("{:>6} {:<{}}{}", nodes.get<int64_t>(), shown, ends_line ? 1 : 26,
                        ends_line ? "\n" : "");
  }
  return text;
}

std::string WeightsText(const Json& weights) {
  std::string text = weights.empty() ? "" : Heading("Weights and constants");
  for (const auto& [dtype, stored] : weights.items()) {
    text += std::format("  {:<14} {:>9} in {:>8} elements of {}\n", dtype, Bytes(stored["bytes"]),
                        Scaled(stored["elements"], ""), Counted(stored["tensors"], "tensor"));
  }
  return text;
}

std::string WorkText(const Json& work) {
  std::string text = Heading("One run");
  if (!work["dims"].empty()) {
    text +=
        Wrapped("at " + SizesText(work["dims"]) +
                    (work["assumed"].empty() ? "" : "; --dim sets the sizes that are assumed here"),
                2);
  }
  if (!work["flops"].is_null()) {
    text += Wrapped(std::format("{}{} in matmuls and convolutions, and {} of activations",
                                work["complete"] ? "" : "at least ", Scaled(work["flops"], "FLOP"),
                                Bytes(work["activation_bytes"])),
                    2);
  }
  return work["complete"]
             ? text
             : text + Wrapped("Not all is counted, since " + work["reason"].get<std::string>(), 2);
}

std::string UnsupportedText(const Json& report) {
  if (report["unsupported"].empty()) {
    return "\n" +
           Styled(
               report["work"]["complete"]
                   ? "opfuse supports every node.\n"
                   : "opfuse knows every operator. `opfuse explain` with inputs checks the rest.\n",
               Style::kGreen);
  }
  std::string text = Heading("Will not run");
  for (const Json& obstacle : report["unsupported"]) {
    text += Wrapped(obstacle["reason"].get<std::string>(), 2);
    if (!obstacle["nodes"].empty())
      text += Wrapped(NodesInALine(obstacle["nodes"], kLineWidth - 6), 6);
  }
  return text;
}

std::string InspectText(const Json& report) {
  Json facts = {"IR version " + report["ir_version"].dump()};
  for (const auto& [domain, version] : report["opsets"].items())
    facts.push_back(domain + " opset " + version.dump());
  if (const auto producer = report["producer"].get<std::string>(); !producer.empty())
    facts.push_back("written by " + producer);
  return Wrapped(Listed(facts), 0) + PortsText("Inputs", report["inputs"]) +
         PortsText("Outputs", report["outputs"]) + OperatorsText(report) +
         WeightsText(report["weights"]) + WorkText(report["work"]) + UnsupportedText(report);
}

Json Inspect(const Request& request) {
  return Json::parse((request.definition_files.empty()
                          ? InspectFile(request.model, request.options)
                          : LoadModel(request).Inspect(request.options))
                         .value());
}

}  // namespace

Command AddInspectCommand(CLI::App& app, Request& request) {
  const CLI::App* inspect = &AddModelCommand(
      app, request, "inspect", "Show the ports, operators and weights, and what will not run",
      "model.onnx --dim batch=8");
  return {inspect, Inspect, InspectText};
}

}  // namespace opfuse::cli
