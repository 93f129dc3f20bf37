#include <format>

#include "cli/commands.h"

namespace opfuse::cli {
namespace {

std::string DevicesText(const Json& report) {
  constexpr size_t kIndent = 9;
  std::string text;
  for (const Json& device : report["devices"]) {
    std::string line = device["name"];
    if (device.contains("capability")) {
      line +=
          std::format(", capability {}, {} SMs, {}, {} of L2",
                      device["capability"].get<std::string>(), device["multiprocessors"].get<int>(),
                      Bytes(device["memory_bytes"]), Bytes(device["cache_bytes"]));
    }
    text += Wrapped(line, kIndent, device["device"].get<std::string>());
    if (device.contains("capability"))
      text += Wrapped("peak rates: " + CeilingsText(device), kIndent);
  }
  return report.contains("no_gpu")
             ? text + Wrapped("No GPU: " + report["no_gpu"].get<std::string>(), 0)
             : text;
}

}  // namespace

Command AddDevicesCommand(CLI::App& app, Request& request) {
  CLI::App& devices = *app.add_subcommand("devices", "List the devices");
  devices.footer("Example:\n  opfuse devices --json");
  devices.add_flag("--json", request.json, "Print one JSON object");
  return {&devices, [](const Request&) { return Json::parse(Devices().value()); }, DevicesText};
}

}  // namespace opfuse::cli
