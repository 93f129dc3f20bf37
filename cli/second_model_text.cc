#include "cli/second_model_text.h"

#include <format>

namespace opfuse::cli {
namespace {

std::string ShareText(const Json& share) {
  return share.is_null() ? "-" : std::format("{:.1f}%", 100 * share.get<double>());
}

std::string FidelityRow(const Json& output) {
  const Json& cosine = output["cosine"];
  std::string text =
      std::format("{:<24} {:>9} {:>7} {:>7}", Elided(output["name"].get<std::string>(), 24),
                  cosine.is_null() ? "-" : std::format("{:.6f}", cosine["min"].get<double>()),
                  ShareText(output["top_1"]), ShareText(output["top_k"]));
  for (const char* statistic : {"relative", "p50", "p90", "p99", "max"})
    text += std::format(" {:>9}", ErrorText(output["error"][statistic]));
  return text + "\n";
}

std::string ThresholdsText(const Json& thresholds) {
  if (thresholds.is_null()) return {};
  Json flags = Json::array();
  for (const auto& [key, flag] : {std::pair("min_cosine", "--min-cosine"),
                                  {"min_top_1", "--min-top-1"},
                                  {"min_top_k", "--min-top-k"}}) {
    if (!thresholds[key].is_null())
      flags.push_back(std::format("{} {}", flag, thresholds[key].dump()));
  }
  for (const auto& [statistic, most] : thresholds["max_error"].items())
    flags.push_back(std::format("--max-error {}={}", statistic, most.dump()));
  return Wrapped("Judged by " + Listed(flags), 0);
}

std::string PartingText(const Json& against) {
  const auto place = [](const Json& layer) {
    return std::format("{}, from {} ({}), with a relative error of {}",
                       layer["tensor"].get<std::string>(), layer["node"].get<std::string>(),
                       layer["operator"].get<std::string>(), ErrorText(layer["error"]));
  };
  const Json& first = against["first_difference"];
  if (against["layers"].is_null()) return {};
  if (first.is_null()) {
    return Wrapped(
        std::format("The two files name {} alike, and none differs by more than rounding.",
                    Counted(against["layers"].size(), "float tensor")),
        0);
  }
  std::string text = Wrapped("The models first part at " + place(first), 0);
  if (against["largest_rise"] != first)
    text += Wrapped("The error grows most at " + place(against["largest_rise"]), 0);
  return text;
}

}  // namespace

std::string SecondModelText(const Json& against) {
  std::string text = Wrapped(std::format("Against {}, on {}", against["model"].get<std::string>(),
                                         Counted(against["samples"], "sample")),
                             0);
  text += Styled(std::format("{:<24} {:>9} {:>7} {:>7} {:>9} {:>9} {:>9} {:>9} {:>9}\n", "output",
                             "cosine", "top-1", "top-" + against["k"].dump(), "relative",
                             "p50 error", "p90", "p99", "max"),
                 Style::kBold);
  for (const Json& output : against["outputs"]) text += FidelityRow(output);
  if (against["samples"] > 1) {
    text +=
        Wrapped("Cosine and relative error are the worst of any sample. The furthest apart is " +
                    against["worst_sample"].get<std::string>(),
                0);
  }
  return text + ThresholdsText(against["thresholds"]) + PartingText(against);
}

}  // namespace opfuse::cli
