// The times that reports predict. The fuser ranks merges by the estimate of each kernel alone, and
// this adds what programmatic dependent launch and L2 do to one that follows another.
#pragma once

#include <vector>

#include "ir/plan/plan.h"
#include "ir/target/device_description.h"

namespace opf {

// For each of the plan's launches.
std::vector<double> ForecastUs(const Plan& plan, const DeviceDescription& device);

}  // namespace opf
