#include "runtime/footprint.h"

namespace opf {

void AddFootprint(const Plan& plan, Footprint& footprint) {
  // Most of a launch's is the driver's, for its node.
  constexpr int64_t kBytesOfLaunch = 6 << 10;
  constexpr int64_t kBytesOfBuffer = 512;
  std::vector<const Launch*> launches = plan.launches();
  footprint.push_back({&plan,
                       {.host = kBytesOfLaunch * (1 + std::ssize(launches)) +
                                kBytesOfBuffer * std::ssize(plan.buffers)}});
  for (const Launch& launch : plan.preparation) launches.push_back(&launch);
  for (const Launch* launch : launches) {
    MemoryBlock sources{&launch->candidates.front()};
    for (const Call& call : launch->candidates) {
      if (const auto* kernel = std::get_if<KernelCall>(&call))
        sources.bytes.host += std::ssize(kernel->source);
    }
    footprint.push_back(sources);
  }
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.constant.has_value())
      footprint.push_back({buffer.constant.data(), {.host = buffer.bytes}});
  }
}

}  // namespace opf
