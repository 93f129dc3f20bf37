#include "runtime/cuda/devices.h"

#include "runtime/cuda/cuda.h"

namespace opf {
namespace {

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

GpuList Find() {
  GpuList list;
  int count = 0;
  int driver = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaDriverGetVersion(&driver);
    list.why_none = driver == 0 ? "no NVIDIA driver is installed" : cudaGetErrorString(status);
    return list;
  }
  for (int ordinal = 0; ordinal < count; ++ordinal) list.gpus.push_back(DescribeGpu(ordinal));
  return list;
}

}  // namespace

const GpuList& FindGpus() {
  static const GpuList kList = Find();
  return kList;
}

}  // namespace opf
