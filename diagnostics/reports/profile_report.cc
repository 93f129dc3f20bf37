#include <algorithm>
#include <cmath>

#include "diagnostics/profile.h"
#include "diagnostics/reports/page.h"
#include "diagnostics/reports/plan_json.h"
#include "diagnostics/reports/reports.h"
#include "engine/inputs/read_files.h"
#include "frontend/model/own_files.h"
#include "support/error.h"
#include "support/pending_file.h"

namespace opf {
namespace {

// A rate of something that took no time is not finite, which JSON gives as null.
Json MeasuresJson(const Profile& profile, const Cost& cost, const LaunchTime& time, double sum_us) {
  Json json = {{"time_us", time.us},
               {"between_marks_us", time.between_marks_us},
               {"share", sum_us > 0 ? time.us / sum_us : 0},
               {"gb_per_s", static_cast<double>(cost.bytes) / time.us / 1e3},
               {"tflop_per_s", cost.flops / time.us / 1e6},
               {"floor_us", nullptr},
               {"over_floor", nullptr},
               {"bound", nullptr},
               {"beats_datasheet", false}};
  if (!profile.is_on_gpu) return json;
  const Roofline roofline = AgainstCeilings(cost, time, profile.target);
  json.update({{"floor_us", roofline.roofline_us},
               {"over_floor", time.us / roofline.roofline_us},
               {"bound", Name(roofline.bound)},
               {"beats_datasheet", roofline.beats_datasheet}});
  return json;
}

Json MedianPredictionError(const Json& kernels) {
  std::vector<double> errors;
  for (const Json& kernel : kernels) {
    const double us = kernel["time_us"];
    if (us > 0) errors.push_back(std::abs(kernel["predicted_us"].get<double>() - us) / us);
  }
  if (errors.empty()) return nullptr;
  const auto middle = errors.begin() + std::ssize(errors) / 2;
  std::ranges::nth_element(errors, middle);
  return *middle;
}

// In the Trace Event Format, with the kernels end to end on one track.
Json TraceJson(const Json& report) {
  Json events = Json::array();
  for (const auto& [kind, name] :
       {std::pair("process_name", report["device"]), {"thread_name", "kernels"}}) {
    events.push_back(
        {{"ph", "M"}, {"pid", 1}, {"tid", 1}, {"name", kind}, {"args", {{"name", name}}}});
  }
  // A viewer rounds to nanoseconds, and drops a slice that then overlaps the next.
  int64_t start_ns = 0;
  for (const Json& kernel : report["kernels"]) {
    const int64_t ns = std::llround(kernel["time_us"].get<double>() * 1e3);
    Json details = kernel;
    details.erase("guards");
    events.push_back({{"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"name", kernel["name"]},
                      {"cat", kernel["emitter"]},
                      {"ts", static_cast<double>(start_ns) / 1e3},
                      {"dur", static_cast<double>(std::max<int64_t>(ns - 2, 0)) / 1e3},
                      {"args", std::move(details)}});
    start_ns += ns;
  }
  return {{"displayTimeUnit", "ns"}, {"traceEvents", std::move(events)}};
}

void CheckTraceFile(const SourceModel& model, const Options& options) {
  if (IsSameEntry(options.trace, options.report))
    throw InvalidInput(Quoted(options.trace.string()), " cannot be both the trace and the report");
  CheckOutputs({options.trace}, model, options);
  CheckWritable(options.trace);
}

}  // namespace

std::string ProfileReport(const SourceModel& model, const Options& options,
                          const std::vector<TensorView>& inputs,
                          const std::shared_ptr<ArtifactStore>& artifacts) {
  Page page(model, options);
  if (!options.trace.empty()) CheckTraceFile(model, options);
  const Profile profile = MeasureProfile(model, options, inputs, artifacts);
  Json steps = StepsJson(profile.plan, profile.target);
  double sum_us = 0;
  for (const LaunchTime& time : profile.times) sum_us += time.us;
  for (size_t i = 0; const Launch* launch : profile.plan.launches()) {
    steps["kernels"][i].update(MeasuresJson(profile, launch->cost, profile.times[i], sum_us));
    ++i;
  }
  const Json json = {{"device", profile.device},
                     {"time_us", profile.run_us},
                     {"ceilings", profile.is_on_gpu ? CeilingsJson(profile.target) : Json()},
                     {"median_prediction_error",
                      profile.is_on_gpu ? MedianPredictionError(steps["kernels"]) : Json()},
                     {"kernels", steps["kernels"]},
                     {"host_steps", steps["host_steps"]}};
  if (!options.trace.empty())
    WriteFile(options.trace, Dump(TraceJson(json)), Readers::Of(FilesOf(model)));
  page.Write("profile", json, inputs, profile.plan, profile.remarks, profile.target);
  return Dump(json);
}

}  // namespace opf
