#include "ir/target/device_description.h"

#include <map>

#include "absl/strings/ascii.h"
#include "support/error.h"

namespace opf {

double DeviceDescription::instructions_per_us() const {
  const int lanes = capability <= 80 ? 64 : 128;
  return lanes * multiprocessors * clock_mhz;
}

double DeviceDescription::product_flops_per_us(DType operands, bool tf32) const {
  // Dense fp16 operations of one multiprocessor in one cycle, with fp32 sums.
  int tensor_rate = 1024;
  if (capability == 80) tensor_rate = 2048;
  if (capability == 90) tensor_rate = 4096;
  if (capability / 10 == 10) tensor_rate = 8192;
  const double half = tensor_rate * clock_mhz * multiprocessors;
  if (IsHalf(operands)) return half;
  return operands == DType::kF32 && tf32 ? half / 2 : 2 * instructions_per_us();
}

DeviceDescription DescribeTarget(std::string_view target) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  const std::map<std::string, DeviceDescription> targets = {
      {"a100", {"NVIDIA A100", 80, 108, 80 * kGiB, 2.039e6, 1410}},
      {"h100", {"NVIDIA H100", 90, 132, 80 * kGiB, 3.352e6, 1980}},
      {"h200", {"NVIDIA H200", 90, 132, 141 * kGiB, 4.8e6, 1980}},
      {"l40s", {"NVIDIA L40S", 89, 142, 48 * kGiB, 0.864e6, 2520}},
      {"rtx5090", {"NVIDIA GeForce RTX 5090", 120, 170, 32 * kGiB, 1.792e6, 2407}},
  };
  const auto found = targets.find(absl::AsciiStrToLower(target));
  if (found != targets.end()) return found->second;
  std::string known;
  for (const auto& [name, description] : targets) absl::StrAppend(&known, " ", name);
  throw InvalidInput("there is no target ", Quoted(target), "; choose one of:", known);
}

}  // namespace opf
