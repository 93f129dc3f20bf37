#include "codegen/forecast.h"

namespace opf {
namespace {

ChainedTime ChainedTimeOf(const Launch& launch, const DeviceDescription& device) {
  const Rates& rates = device.rates();
  const auto* kernel = std::get_if<KernelCall>(&launch.candidates.front());
  // A library's kernel waits for the one before it to end.
  if (kernel == nullptr) return rates.chained_library;
  // These fill a pipeline before they first multiply.
  if (launch.emitter == EmitterKind::kGemm) return rates.chained_gemm;
  if (launch.emitter == EmitterKind::kConv) return rates.chained_conv;
  // Tensor cores read from dynamic shared memory.
  if (launch.emitter == EmitterKind::kAttention && kernel->shared_bytes == 0)
    return rates.chained_vector_attention;
  if (launch.emitter == EmitterKind::kAttention)
    return kernel->splits_fp32 ? rates.chained_split_attention : rates.chained_attention;
  // The others find much of what the kernel before them wrote in L2.
  const bool is_cached = launch.cost.bytes <= 2 * device.architecture().cached_bytes;
  return is_cached ? rates.chained_cached : rates.chained_streaming;
}

}  // namespace

std::vector<double> ForecastUs(const Plan& plan, const DeviceDescription& device) {
  const double launch_us = device.rates().launch_us;
  std::vector<double> times;
  for (const Launch* launch : plan.launches()) {
    const bool is_chained = device.architecture().has_pdl && !times.empty();
    const auto [start_us, factor] =
        is_chained ? ChainedTimeOf(*launch, device) : ChainedTime{launch_us, 1};
    times.push_back(start_us + factor * (launch->cost.time_us - launch_us));
  }
  return times;
}

}  // namespace opf
