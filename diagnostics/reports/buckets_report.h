#pragma once

#include "engine/options.h"
#include "support/json.h"

namespace opf {

// The ranges of the options, the buckets that cover them on `device`, and the guards of each.
Json BucketsReport(const SourceModel& model, const Options& options,
                   const DeviceDescription& device);

}  // namespace opf
