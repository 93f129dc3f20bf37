// What the compiler knows of a GPU. It is plain data, so compiling needs no device.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ir/target/architecture.h"
#include "ir/tensor/dtype.h"

namespace opf {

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

  const Architecture& architecture() const { return Architecture::Of(capability); }
  const Rates& rates() const { return architecture().rates; }
  double instructions_per_us() const;
  double matmul_flops_per_us(DType operands, bool tf32) const;
  // The times of good kernels: to move these bytes, and for one that does no more than that.
  double MemoryUs(int64_t bytes) const;
  double StreamingUs(int64_t bytes) const { return rates().launch_us + MemoryUs(bytes); }
  double CyclesToUs(double cycles) const { return cycles / (rates().clock_efficiency * clock_mhz); }
};

// Such as "h100" or "t4". The error for an unknown one lists them all.
DeviceDescription DescribeTarget(std::string_view target);

}  // namespace opf
