#include "codegen/forecast.h"

#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

// In place of the estimate's launch, and as a factor on the rest of it. They are an H100's, and
// bench/forecast.py prints those that fit a run best.
struct InNetwork {
  double start_us, factor;
};

InNetwork InNetworkFor(const Launch& launch) {
  const auto* kernel = std::get_if<KernelCall>(&launch.candidates.front());
  // A library's kernel waits for the one before it to end.
  if (kernel == nullptr) return {3.5, 1};
  // These fill a pipeline before their first product, and their last wave is partly idle.
  if (launch.emitter == "tile") return {2.8, 1.2};
  if (launch.emitter == "attention") return {5.5, kernel->splits_fp32 ? 0.85 : 1.05};
  // The others start behind the kernel before them, and find much of what it wrote in L2.
  return {1.3, launch.cost.bytes <= 2 * kMostCachedBytes ? 0.8 : 1};
}

}  // namespace

std::vector<double> ForecastUs(const Plan& plan, const DeviceDescription& device) {
  constexpr size_t kLeastLaunchesOfNetwork = 8;
  const std::vector<const Launch*> launches = plan.launches();
  const bool is_network =
      device.starts_kernels_early() && launches.size() >= kLeastLaunchesOfNetwork;
  std::vector<double> times;
  for (const Launch* launch : launches) {
    const auto [start_us, factor] = is_network ? InNetworkFor(*launch) : InNetwork{kLaunchUs, 1};
    times.push_back(start_us + factor * (launch->cost.time_us - kLaunchUs));
  }
  return times;
}

}  // namespace opf
