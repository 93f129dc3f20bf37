#include "ir/target/device_description.h"

#include <map>

#include "absl/strings/ascii.h"
#include "support/error.h"

namespace opf {

double DeviceDescription::instructions_per_us() const {
  return architecture().fp32_lanes * multiprocessors * clock_mhz;
}

double DeviceDescription::MemoryUs(int64_t bytes) const {
  return static_cast<double>(bytes) / (bytes_per_us * rates().memory_efficiency);
}

double DeviceDescription::matmul_flops_per_us(DType operands, bool tf32) const {
  const double half = architecture().tensor_flops_per_cycle * clock_mhz * multiprocessors;
  if (IsHalf(operands)) return half;
  if (ByteWidth(operands) == 1) return 2 * half;
  return operands == DType::kF32 && tf32 ? half / 2 : 2 * instructions_per_us();
}

DeviceDescription DescribeTarget(std::string_view target) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  const std::map<std::string, DeviceDescription> targets = {
      {"a10", {"NVIDIA A10", 86, 72, 24 * kGiB, 0.6e6, 1695}},
      {"a100", {"NVIDIA A100", 80, 108, 80 * kGiB, 2.039e6, 1410}},
      {"b200", {"NVIDIA B200", 100, 148, 180 * kGiB, 7.7e6, 1965}},
      {"h100", {"NVIDIA H100", 90, 132, 80 * kGiB, 3.352e6, 1980}},
      {"h200", {"NVIDIA H200", 90, 132, 141 * kGiB, 4.8e6, 1980}},
      {"l4", {"NVIDIA L4", 89, 58, 24 * kGiB, 0.3e6, 2040}},
      {"l40s", {"NVIDIA L40S", 89, 142, 48 * kGiB, 0.864e6, 2520}},
      {"rtx5090", {"NVIDIA GeForce RTX 5090", 120, 170, 32 * kGiB, 1.792e6, 2407}},
      {"t4", {"Tesla T4", 75, 40, 16 * kGiB, 0.32e6, 1590}},
  };
  const auto found = targets.find(absl::AsciiStrToLower(target));
  if (found != targets.end()) return found->second;
  std::string known;
  for (const auto& [name, description] : targets) absl::StrAppend(&known, " ", name);
  throw InvalidInput("there is no target ", Quoted(target), "; choose one of:", known);
}

}  // namespace opf
