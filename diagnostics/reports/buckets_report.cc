#include "diagnostics/reports/buckets_report.h"

#include "engine/buckets/buckets.h"

namespace opf {

Json BucketsReport(const SourceModel& model, const Options& options,
                   const DeviceDescription& device) {
  Json report = {{"ranges", Json::object()}, {"buckets", Json::array()}};
  if (options.ranges.empty()) return report;
  for (const auto& [name, range] : options.ranges)
    report["ranges"][name] = {range.least, range.typical, range.most};
  Buckets buckets(model, options, device);
  for (const auto& bucket : buckets.CoverRanges(kMostPlansOfRanges).buckets) {
    if (!bucket->CanPad()) continue;
    Json guards = Json::array();
    for (const SizeGuard& guard : bucket->model().guards()) {
      if (!guard.HoldsThroughout(bucket->box())) guards.push_back(guard.ToString());
    }
    report["buckets"].push_back({{"sizes", bucket->box().ToString()}, {"guards", guards}});
  }
  return report;
}

}  // namespace opf
