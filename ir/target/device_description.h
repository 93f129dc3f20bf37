// What the compiler knows of a GPU. It is plain data, so compiling needs no device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ir/tensor/dtype.h"

namespace opf {

// So much stays in L2 from one kernel to the next.
inline constexpr int64_t kMostCachedBytes = int64_t{24} << 20;

struct DeviceDescription {
  std::string name;
  int capability = 0;  // 90 for compute capability 9.0.
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
  // Datasheet rates.
  double bytes_per_us = 0;
  double clock_mhz = 0;
  // Such as 91400, or 0 without cuDNN. A named target is taken to have a recent one. For a GPU
  // that is present it is unset until a model needs it, because asking loads the library.
  std::optional<int64_t> cudnn_version = 91900;
  int64_t cache_bytes = 0;  // Of L2. Known only of a GPU that is present.

  bool has_clusters() const { return capability >= 90; }
  // By programmatic dependent launch.
  bool starts_kernels_early() const { return capability >= 90; }
  double instructions_per_us() const;
  double product_flops_per_us(DType operands, bool tf32) const;
};

// "h100", "h200", "a100", "l40s" or "rtx5090".
DeviceDescription DescribeTarget(std::string_view target);

}  // namespace opf
