#include "cli/tables.h"

#include <algorithm>
#include <array>
#include <format>
#include <map>
#include <vector>

namespace opfuse::cli {
namespace {

constexpr size_t kLineWidth = 100;

std::string Bytes(double bytes) {
  constexpr std::array kUnits = {"B", "KB", "MB", "GB", "TB"};
  size_t unit = 0;
  for (; bytes >= 1000 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return std::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string Counted(size_t count, std::string_view noun) {
  return std::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// Breaks `text` at spaces into indented lines.
std::string Wrapped(std::string_view text, size_t indent) {
  std::string lines;
  const size_t room = kLineWidth - indent;
  while (!text.empty()) {
    const size_t end = text.size() <= room ? text.size() : std::min(text.rfind(' ', room), room);
    lines += std::format("{:{}}{}\n", "", indent, text.substr(0, end));
    text.remove_prefix(end < text.size() && text[end] == ' ' ? end + 1 : end);
  }
  return lines;
}

std::string Listed(const Json& names) {
  std::string text;
  for (const Json& name : names) text += (text.empty() ? "" : ", ") + Printable(name);
  return text;
}

std::string RewritesText(const Json& rewrites) {
  std::map<std::string, int> counts;
  for (const Json& rewrite : rewrites) ++counts[rewrite["rule"]];
  Json parts = Json::array();
  for (const auto& [rule, count] : counts)
    parts.push_back(count == 1 ? rule : std::format("{} x{}", rule, count));
  return parts.empty() ? "" : "\nRewrites\n" + Wrapped(Listed(parts), 2);
}

std::string RefusalsText(const Json& refusals) {
  std::string text = refusals.empty() ? "" : "\nNot fused\n";
  for (const Json& refusal : refusals) {
    const std::string rule = refusal["rule"];
    text += Wrapped(Listed(refusal["nodes"]), 2);
    text += Wrapped((rule == "fuse" ? "" : rule + ": ") + Printable(refusal["reason"]), 6);
  }
  return text;
}

std::string KernelsText(const Json& kernels) {
  std::string text;
  int number = 0;
  for (const Json& kernel : kernels) {
    text += std::format("{:>3}  {:<8} {:>9} {:>9.1f} us  {}\n", ++number,
                        kernel["emitter"].get<std::string>(), Bytes(kernel["bytes"]),
                        kernel["predicted_us"].get<double>(), kernel["name"].get<std::string>());
    text += Wrapped(kernel["detail"].get<std::string>(), 5) +
            Wrapped("from " + Listed(kernel["nodes"]), 5);
    if (kernel.contains("source")) text += "\n" + kernel["source"].get<std::string>() + "\n";
  }
  return text;
}

std::string SideRow(std::string_view label, const Json& side) {
  const std::string time =
      side["time_us"].is_null() ? "-" : std::format("{:.1f} us", side["time_us"].get<double>());
  const Json& error = side["error"];
  return std::format("{:<8} {:>12} {:>8} {:>12} {:>14}\n", label, time, side["kernels"].get<int>(),
                     Bytes(side["bytes"]),
                     error.is_null() ? "inf" : std::format("{:.1e}", error.get<double>()));
}

}  // namespace

std::string Printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

std::string OptimizeText(const Json& report) {
  std::string text =
      std::format("Wrote {} ({}): {} became {}, with {}\n", Printable(report["output"]),
                  Bytes(report["bytes"]), Counted(report["before"]["nodes"], "node"),
                  report["after"]["nodes"].get<int>(), Counted(report["fusions"], "fused group"));
  if (!report["data_file"].is_null())
    text += std::format("Its weights are in {}\n", Printable(report["data_file"]));
  const std::map<std::string, int> before = report["before"]["operators"];
  std::map<std::string, int> after = report["after"]["operators"];
  for (const auto& [op_type, count] : before) after.try_emplace(op_type, 0);
  for (const auto& [op_type, count] : after) {
    const int old_count = before.contains(op_type) ? before.at(op_type) : 0;
    if (count != old_count)
      text += std::format("  {:<24} {:>5} -> {}\n", Printable(op_type), old_count, count);
  }
  return text + RewritesText(report["rewrites"]) + RefusalsText(report["refused"]);
}

std::string RunText(const Json& report) {
  std::string text;
  for (const Json& output : report["outputs"]) {
    text += std::format("{}: {}{}", Printable(output["name"]), output["dtype"].get<std::string>(),
                        output["shape"].dump());
    for (const char* statistic : {"min", "max", "mean"}) {
      if (output[statistic].is_number())
        text += std::format("  {} {:.6g}", statistic, output[statistic].get<double>());
    }
    if (output["not_finite"] != 0)
      text += std::format("  not finite {}", output["not_finite"].get<int64_t>());
    text += "\n";
  }
  return text;
}

std::string CompareText(const Json& report) {
  const bool timed = !report["fused"]["time_us"].is_null();
  std::string text =
      std::format("{}, {}, compiled in {:.1f} s\n", report["device"].get<std::string>(),
                  report["precision"].get<std::string>(), report["compile_s"].get<double>());
  if (!timed)
    text += "No GPU is in use: both sides were evaluated on the CPU, and there is no GPU time.\n";
  text += std::format("\n{:<8} {:>12} {:>8} {:>12} {:>14}\n", "", "time", "kernels", "bytes moved",
                      "error vs fp64");
  text += SideRow("unfused", report["unfused"]) + SideRow("fused", report["fused"]) + "\n";
  for (const Json& output : report["outputs"]) {
    const std::string name = Printable(output["name"]);
    if (output["verdict"] != "passed")
      text += Wrapped(std::format("{}: {}", name, output["reason"].get<std::string>()), 0);
    if (const size_t count = output["near_discontinuity"]; count > 0) {
      text += std::format("{}: {} within rounding of a discontinuity\n", name,
                          Counted(count, "element"));
    }
    if (const size_t count = output["not_finite"]; count > 0) {
      text += std::format("{}: {} NaN or infinite\n", name, Counted(count, "element"));
    }
  }
  text += report["verdict"].get<std::string>();
  if (timed && report["passed"]) {
    text +=
        std::format(", at {:.2f}x the unfused speed", report["unfused"]["time_us"].get<double>() /
                                                          report["fused"]["time_us"].get<double>());
    if (const Json& split = report["unfused_split_us"]; !split.is_null()) {
      text += std::format(": {:.2f}x from fp32 on tensor cores, and {:.2f}x from fusion",
                          report["unfused"]["time_us"].get<double>() / split.get<double>(),
                          split.get<double>() / report["fused"]["time_us"].get<double>());
    }
  }
  return text + "\n";
}

std::string ExplainText(const Json& report) {
  std::string text =
      std::format("{} on {}, with bytes moved and predicted time\n",
                  Counted(report["kernels"].size(), "kernel"), report["target"].get<std::string>());
  text += KernelsText(report["kernels"]);
  if (!report["prepared"].empty())
    text += "\nRun once, on the weights\n" + KernelsText(report["prepared"]);
  if (!report["host_steps"].empty()) text += "\nRun on the host\n";
  for (const Json& step : report["host_steps"]) text += Wrapped(Listed(step["nodes"]), 2);
  text += RewritesText(report["rewrites"]) + RefusalsText(report["refused"]);
  return report.contains("ir") ? text + "\n" + report["ir"].get<std::string>() : text;
}

std::string DevicesText(const Json& report) {
  std::string text;
  for (const Json& device : report["devices"]) {
    text += std::format("{:<8} {}", device["device"].get<std::string>(),
                        device["name"].get<std::string>());
    if (device.contains("capability")) {
      text +=
          std::format(", capability {}, {} SMs, {} at {:.2f} TB/s",
                      device["capability"].get<std::string>(), device["multiprocessors"].get<int>(),
                      Bytes(device["memory_bytes"]), device["memory_tb_per_s"].get<double>());
    }
    text += "\n";
  }
  return report.contains("no_gpu")
             ? text + std::format("No GPU: {}\n", report["no_gpu"].get<std::string>())
             : text;
}

}  // namespace opfuse::cli
