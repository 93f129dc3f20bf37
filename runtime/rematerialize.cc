#include "runtime/rematerialize.h"

#include <algorithm>

namespace opf {
namespace {

// A smaller value is not worth a launch.
constexpr int64_t kLeastExpandedBytes = 64 << 10;
// More than decoding 4-bit weights into fp64 gives, so that no layer's weights count.
constexpr int64_t kLeastExpansion = 32;

int64_t BytesIn(const Plan& plan, const std::vector<int>& buffers) {
  int64_t bytes = 0;
  for (const int buffer : buffers) bytes += plan.buffers[buffer].bytes;
  return bytes;
}

bool IsExpansion(const Plan& plan, const Launch& launch) {
  return std::holds_alternative<KernelCall>(launch.candidates.front()) && launch.cost.flops == 0 &&
         BytesIn(plan, launch.outputs) >=
             std::max(kLeastExpandedBytes, kLeastExpansion * BytesIn(plan, launch.inputs));
}

// Whether the launch is the only one of the preparation that touches its outputs.
bool EndsPreparation(const Plan& plan, const Launch& launch) {
  return std::ranges::all_of(launch.outputs, [&](int output) {
    const auto reads = [&](const Launch& other) {
      return std::ranges::any_of(other.inputs,
                                 [&](int input) { return plan.PlaceOf(input).whole == output; });
    };
    return plan.buffers[output].kind == Buffer::Kind::kPrepared &&
           std::ranges::none_of(plan.preparation, reads);
  });
}

}  // namespace

Plan RematerializeExpansions(Plan plan) {
  // A check would make the runs of a plan that has none wait.
  const bool has_checks = std::ranges::any_of(plan.launches(), [](const Launch* launch) {
    const auto* kernel = std::get_if<KernelCall>(&launch->candidates.front());
    return kernel != nullptr && kernel->checks_indices;
  });
  std::vector<Launch> once;
  Segment each_run;
  for (const Launch& launch : plan.preparation) {
    const bool moves =
        IsExpansion(plan, launch) && EndsPreparation(plan, launch) &&
        (has_checks || !std::get<KernelCall>(launch.candidates.front()).checks_indices);
    (moves ? each_run.launches : once).push_back(launch);
  }
  if (each_run.launches.empty()) return plan;
  for (const Launch& launch : each_run.launches) {
    for (const int output : launch.outputs) plan.buffers[output].kind = Buffer::Kind::kTemporary;
  }
  plan.preparation = std::move(once);
  // In a segment of their own, since a kernel reads what it takes for weights before the kernel in
  // front of it has ended.
  std::vector<Step> steps = {std::move(each_run)};
  std::ranges::move(plan.steps, std::back_inserter(steps));
  plan.steps = std::move(steps);
  return plan;
}

}  // namespace opf
