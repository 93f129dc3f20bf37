#include "runtime/memory_plan.h"

#include <algorithm>
#include <map>

namespace opf {
namespace {

constexpr int64_t kAlignment = 256;

struct Access {
  const std::vector<int>& inputs;
  const std::vector<int>& outputs;
};

std::vector<Access> Accesses(const Plan& plan) {
  std::vector<Access> accesses;
  for (const Step& step : plan.steps) {
    if (const auto* host = std::get_if<HostStep>(&step)) {
      accesses.push_back({host->inputs, host->outputs});
      continue;
    }
    for (const Launch& launch : std::get<Segment>(step).launches)
      accesses.push_back({launch.inputs, launch.outputs});
  }
  return accesses;
}

// The start of the smallest gap that holds `bytes`, or else the end of what is in use.
int64_t BestFit(const std::map<int64_t, int64_t>& ends_by_start, int64_t bytes) {
  std::optional<std::pair<int64_t, int64_t>> best;
  int64_t free_from = 0;
  for (const auto& [start, end] : ends_by_start) {
    const std::pair gap(start - free_from, free_from);
    if (gap.first >= bytes && (!best || gap < *best)) best = gap;
    free_from = end;
  }
  return best ? best->second : free_from;
}

}  // namespace

MemoryPlan PlanMemory(const Plan& plan) {
  const std::vector<Access> accesses = Accesses(plan);
  std::vector<size_t> last_use(plan.buffers.size());
  for (size_t time = 0; time < accesses.size(); ++time) {
    for (const int buffer : accesses[time].inputs) last_use[buffer] = time;
    for (const int buffer : accesses[time].outputs) last_use[buffer] = time;
  }
  MemoryPlan memory{.offsets = Ints(plan.buffers.size())};
  std::map<int64_t, int64_t> in_use;
  std::multimap<size_t, int64_t> releases;
  for (size_t time = 0; time < accesses.size(); ++time) {
    for (const int buffer : accesses[time].outputs) {
      if (plan.buffers[buffer].kind != Buffer::Kind::kTemporary) continue;
      const int64_t bytes = RoundUp(std::max<int64_t>(plan.buffers[buffer].bytes, 1), kAlignment);
      const int64_t offset = memory.offsets[buffer] = BestFit(in_use, bytes);
      in_use[offset] = CheckedAdd(offset, bytes);
      memory.bytes = std::max(memory.bytes, offset + bytes);
      releases.emplace(last_use[buffer], offset);
    }
    while (auto released = releases.extract(time)) in_use.erase(released.mapped());
  }
  return memory;
}

}  // namespace opf
