#include "runtime/cuda/devices.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/cuda/cuda.h"
#include "support/error.h"
#include "support/fork.h"

namespace opf {
namespace {

// CUDA 13 compiles for nothing older, such as a V100.
constexpr int kOldestCapability = 75;

DeviceDescription DescribeGpu(int ordinal) {
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, ordinal), "describing the GPU");
  const auto megahertz = [&](cudaDeviceAttr attribute) {
    int kilohertz = 0;
    Check(cudaDeviceGetAttribute(&kilohertz, attribute, ordinal), "reading the GPU's clocks");
    return kilohertz / 1e3;
  };
  constexpr double kTransfersPerCycle = 2;
  return {.name = properties.name,
          .capability = properties.major * 10 + properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
          .bytes_per_us = kTransfersPerCycle * megahertz(cudaDevAttrMemoryClockRate) *
                          properties.memoryBusWidth / 8,
          .clock_mhz = megahertz(cudaDevAttrClockRate),
          .cudnn_version = std::nullopt,
          .cache_bytes = properties.l2CacheSize};
}

std::string WhyCudaDoesNotStart(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed, or this container was given no GPU";
  if (status == cudaErrorInsufficientDriver) {
    return absl::StrCat("the NVIDIA driver is for CUDA ", driver / 1000, ".", driver % 1000 / 10,
                        ", and opfuse needs one for CUDA 13");
  }
  if (status == cudaErrorInitializationError)
    return absl::StrCat("CUDA does not start. The usual cause is that ", kForkedAfterCuda);
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return cudaGetErrorString(status);
  return absl::StrCat(cudaGetErrorString(status), ", and CUDA_VISIBLE_DEVICES is ",
                      Quoted(visible));
}

GpuList Find() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
    return {.why_none = WhyCudaDoesNotStart(status)};
  GpuList list;
  for (int ordinal = 0; ordinal < count; ++ordinal) list.gpus.push_back(DescribeGpu(ordinal));
  if (std::ranges::none_of(list.gpus, IsUsable)) list.why_none = WhyUnusable(list.gpus.at(0));
  return list;
}

}  // namespace

const GpuList& FindGpus() {
  static const GpuList kList = Find();
  static const uint32_t kGeneration = ForkGeneration();
  static const GpuList kAfterFork{.why_none = kForkedAfterCuda};
  return kList.gpus.empty() || kGeneration == ForkGeneration() ? kList : kAfterFork;
}

bool IsUsable(const DeviceDescription& gpu) { return gpu.capability >= kOldestCapability; }

std::string WhyUnusable(const DeviceDescription& gpu) {
  const auto dotted = [](int capability) {
    return absl::StrCat(capability / 10, ".", capability % 10);
  };
  return absl::StrCat("the ", gpu.name, " has compute capability ", dotted(gpu.capability),
                      ", and opfuse needs ", dotted(kOldestCapability), " or later");
}

}  // namespace opf
