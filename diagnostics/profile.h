// The time of each launch of a plan, as a run has it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/inputs/inputs.h"
#include "ir/plan/plan.h"
#include "runtime/cache/artifacts.h"

namespace opf {

struct LaunchTime {
  double us = 0;
  double between_marks_us = 0;  // As measured, with what the marks themselves take.
};

struct Profile {
  std::string device;
  bool is_on_gpu = false;
  DeviceDescription target;
  Plan plan;
  std::vector<Remark> remarks;
  double run_us = 0;
  std::vector<LaunchTime> times;  // For each of the plan's launches.
};

// Inputs that are not given are random. The CPU times the evaluation of each kernel's body.
Profile MeasureProfile(const SourceModel& model, const Options& options,
                       const std::vector<TensorView>& given,
                       const std::shared_ptr<ArtifactStore>& artifacts);

// A mark between two launches takes time, and keeps the second from starting early. Takes the same
// off each interval, so that they add up to a run without marks.
std::vector<LaunchTime> WithoutMarks(const std::vector<double>& intervals_us, double run_us);

// A launch against the device's ceilings.
struct Roofline {
  enum class Bound { kMemory, kArithmetic, kLatency };

  double roofline_us = 0;
  Bound bound = Bound::kLatency;
  // No cache explains its speed, so it has likely skipped work.
  bool beats_datasheet = false;
};
Roofline AgainstCeilings(const Cost& cost, const LaunchTime& time, const DeviceDescription& device);
std::string_view Name(Roofline::Bound bound);

}  // namespace opf
