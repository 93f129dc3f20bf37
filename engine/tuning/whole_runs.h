// A short launch overlaps its neighbours and shares L2 with them, so the candidate that is fastest
// alone need not be fastest in its place. This compares candidates by the time of a whole run.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "ir/plan/plan.h"

namespace opf {

inline constexpr int kTimedWholeRuns = 5;

// Equal launches, which take the same candidate.
struct LaunchGroup {
  std::vector<const Launch*> launches;
  size_t choice = 0;

  const Candidates& candidates() const { return launches.front()->candidates; }
};

// Those that take longest, as far as their trials fit a quarter of a second.
std::vector<LaunchGroup> GroupsWorthWholeRuns(const Plan& plan);

// Changes one group after another. `time_us` times a run with the choices as they then are.
void ChooseByWholeRuns(std::span<LaunchGroup> groups, absl::FunctionRef<double()> time_us);

std::string WriteChoices(std::span<const LaunchGroup> groups);
// False, with no change, unless the text has a choice for each group.
bool ReadChoices(std::string_view text, std::span<LaunchGroup> groups);

}  // namespace opf
