#pragma once

#include <string>
#include <vector>

#include "ir/target/device_description.h"

namespace opf {

struct GpuList {
  std::vector<DeviceDescription> gpus;  // By ordinal.
  std::string why_none;
};

const GpuList& FindGpus();

}  // namespace opf
