#include "ir/target/architecture.h"

#include <algorithm>
#include <array>

namespace opf {
namespace {

constexpr auto kArchitectures = std::to_array<Architecture>({
    {.first_capability = 0,
     .fp32_lanes = 64,
     .has_mma = false,
     .shared_bytes = 64 << 10,
     .block_shared_bytes = 64 << 10,
     .paired_shared_bytes = 32 << 10,
     .portable_shared_bytes = 64 << 10},
    {.first_capability = 80, .fp32_lanes = 64, .tensor_flops_per_cycle = 2048},
    {.first_capability = 86},
    {.first_capability = 90,
     .tensor_flops_per_cycle = 4096,
     .has_wgmma = true,
     .has_clusters = true,
     .has_pdl = true,
     .is_measured = true,
     .shared_bytes = 228 << 10,
     .block_shared_bytes = 227 << 10,
     .paired_shared_bytes = 110 << 10,
     .exclusive_shared_bytes = 114 << 10,
     .longest_row = 1 << 17},
    {.first_capability = 100,
     .tensor_flops_per_cycle = 8192,
     .has_clusters = true,
     .has_pdl = true,
     .longest_row = 1 << 17},
    {.first_capability = 110, .has_clusters = true, .has_pdl = true, .longest_row = 1 << 17},
});

}  // namespace

const Architecture& Architecture::Of(int capability) {
  return *std::prev(
      std::ranges::upper_bound(kArchitectures, capability, {}, &Architecture::first_capability));
}

}  // namespace opf
