#include <algorithm>
#include <cmath>
#include <numeric>

#include "diagnostics/benchmark/benchmark.h"
#include "diagnostics/reports/page.h"
#include "diagnostics/reports/plan_json.h"
#include "diagnostics/reports/reports.h"
#include "support/progress.h"

namespace opf {
namespace {

Json MeasurementsJson(std::vector<RequestTimes> measurements) {
  Json list = Json::array();
  for (RequestTimes& measurement : measurements) {
    std::vector<double>& us = measurement.latencies_us;
    std::ranges::sort(us);
    const auto percentile = [&](int64_t percent) {
      return us[CeilDiv(std::ssize(us) * percent, 100) - 1];
    };
    const auto runs = static_cast<double>(us.size());
    list.push_back({{"copies", OrNull(measurement.copies)},
                    {"contexts", measurement.contexts},
                    {"runs", us.size()},
                    {"per_s", runs / measurement.seconds},
                    {"latency_us",
                     {{"min", us.front()},
                      {"mean", std::reduce(us.begin(), us.end()) / runs},
                      {"p50", percentile(50)},
                      {"p90", percentile(90)},
                      {"p99", percentile(99)},
                      {"max", us.back()}}}});
  }
  return list;
}

Json PeerJson(PeerTimes peer) {
  return {{"runtime", peer.runtime},
          {"version", peer.version},
          {"provider", peer.provider},
          {"startup_s", peer.startup_s},
          {"measurements", MeasurementsJson(std::move(peer.measurements))}};
}

Json SizeJson(const BenchCase& bench, const std::vector<NamedTensor>& inputs, BenchResult result,
              double load_s) {
  Json json = {{"dims", Json::object()},
               {"inputs", Json::object()},
               {"kernels", result.kernels},
               {"startup_s", load_s + result.compile_s + result.first_run_s},
               {"load_s", load_s},
               {"compile_s", result.compile_s},
               {"first_run_s", result.first_run_s},
               {"gpu_us", OrNull(result.gpu_us)},
               {"peak_device_bytes", OrNull(result.peak_device_bytes)},
               {"measurements", MeasurementsJson(std::move(result.measurements))},
               {"against", nullptr}};
  for (const auto& [name, size] : bench.dims) json["dims"][name] = size;
  for (const auto& [name, tensor] : inputs) json["inputs"][name] = tensor.sizes();
  return json;
}

}  // namespace

std::string BenchReport(const PlanFile& request, const std::vector<TensorView>& given,
                        double load_s) {
  const SourceModel& model = *request.model;
  const std::vector<BenchCase> cases = CasesOf(request, given);
  // The page shows the kernels of the first size.
  Options first = cases.front().options;
  const bool has_peer = !first.expected.model.empty();
  if (has_peer) CheckPeer(request, first);
  first.expected.model.clear();
  Page page(model, first);
  Json json = {{"device", nullptr},
               {"precision", PrecisionName(NarrowestFloat(ImportFor(model, first, given)),
                                           first.passes.precision)},
               {"sizes", Json::array()}};
  Progress progress(first.progress, "measuring sizes", std::ssize(cases));
  for (const BenchCase& bench : cases) {
    const std::vector<NamedTensor> inputs = CompleteInputs(model, bench.options, given);
    BenchResult result = MeasureCase(bench, inputs);
    json["device"] = result.device;
    Json& size = json["sizes"].emplace_back(SizeJson(bench, inputs, std::move(result), load_s));
    if (has_peer) size["against"] = PeerJson(TimePeer(model, bench.options, inputs));
    progress.Advance();
  }
  if (!first.report.empty()) {
    const DeviceDescription target = ChooseTarget(first);
    const Compiled compiled = Compile(ImportFor(model, first, given), first, target);
    page.Write("bench", json, given, compiled.plan, compiled.remarks, target);
  }
  return Dump(json);
}

}  // namespace opf
