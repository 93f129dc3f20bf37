#pragma once

#include <string>
#include <vector>

#include "ir/target/device_description.h"

namespace opf {

struct GpuList {
  std::vector<DeviceDescription> gpus;  // By ordinal.
  std::string why_none;                 // Set if none of them is usable.
};

// Empty in a child of a process that has used CUDA.
const GpuList& FindGpus();

// Whether kernels can be compiled for it.
bool IsUsable(const DeviceDescription& gpu);
std::string WhyUnusable(const DeviceDescription& gpu);

inline constexpr const char* kForkedAfterCuda =
    "this process was forked from one that had used CUDA, which does not survive a fork; spawn the "
    "process, or fork it earlier";

}  // namespace opf
