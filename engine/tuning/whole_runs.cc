#include "engine/tuning/whole_runs.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace opf {
namespace {

// A smaller gain is noise, and a longer run's noise hides what a launch can gain.
constexpr double kLeastGain = 0.002;
constexpr double kLeastGainUs = 0.4;
constexpr double kLongestRunUs = 1200;
// A longer one owes little of its time to its neighbours.
constexpr double kLongestLaunchUs = 30;

double TotalUs(const LaunchGroup& group) {
  return group.launches.front()->cost.time_us * static_cast<double>(group.launches.size());
}

}  // namespace

std::vector<LaunchGroup> GroupsWorthWholeRuns(const Plan& plan) {
  constexpr double kBudgetUs = 250e3;
  constexpr double kFlushUs = 100;
  constexpr double kRecordingUsOfLaunch = 15;
  constexpr double kLeastShare = 0.02;
  constexpr double kLeastTotalUs = 6;
  const std::vector<const Launch*> launches = plan.launches();
  const double run_us = plan.predicted_us();
  if (plan.has_loops() || launches.size() < 2 || run_us > kLongestRunUs) return {};
  std::vector<LaunchGroup> groups;
  absl::flat_hash_map<const Call*, size_t> group_of;
  for (const Launch* launch : launches) {
    const auto [own, is_new] = group_of.try_emplace(&launch->candidates.front(), groups.size());
    if (is_new) groups.emplace_back();
    groups[own->second].launches.push_back(launch);
  }
  std::erase_if(groups, [&](const LaunchGroup& group) {
    return group.candidates().size() < 2 ||
           !std::holds_alternative<KernelCall>(group.candidates().front()) ||
           group.launches.front()->cost.time_us > kLongestLaunchUs ||
           TotalUs(group) < std::max(kLeastShare * run_us, kLeastTotalUs);
  });
  std::ranges::stable_sort(groups, std::greater<>(), TotalUs);
  const double trial_us = (kTimedWholeRuns + 1) * (run_us + kFlushUs) +
                          kRecordingUsOfLaunch * static_cast<double>(launches.size());
  double left_us = kBudgetUs;
  size_t count = 0;
  for (; count < groups.size(); ++count) {
    left_us -= trial_us * static_cast<double>(groups[count].candidates().size());
    if (left_us < 0) break;
  }
  groups.resize(count);
  return groups;
}

void ChooseByWholeRuns(std::span<LaunchGroup> groups, absl::FunctionRef<double()> time_us) {
  const auto beats = [](double own_us, double other_us) {
    return own_us < other_us - std::max(kLeastGain * other_us, kLeastGainUs);
  };
  for (LaunchGroup& group : groups) {
    const auto time_with = [&](size_t candidate) {
      group.choice = candidate;
      return time_us();
    };
    const size_t held = group.choice;
    std::vector<double> times(group.candidates().size());
    for (size_t i = 0; i < times.size(); ++i) times[i] = time_with(i);
    const size_t best = std::ranges::min_element(times) - times.begin();
    // The GPU's clock drifts, so the two meet again.
    const auto wins_again = [&] {
      const double held_us = time_with(held);
      return beats(time_with(best), held_us);
    };
    group.choice = beats(times[best], times[held]) && wins_again() ? best : held;
  }
}

std::string WriteChoices(std::span<const LaunchGroup> groups) {
  return absl::StrJoin(groups, " ", [](std::string* text, const LaunchGroup& group) {
    absl::StrAppend(text, group.choice);
  });
}

bool ReadChoices(std::string_view text, std::span<LaunchGroup> groups) {
  const std::vector<std::string_view> words = absl::StrSplit(text, ' ');
  if (words.size() != groups.size()) return false;
  std::vector<size_t> choices(words.size());
  for (size_t i = 0; i < words.size(); ++i) {
    if (!absl::SimpleAtoi(words[i], &choices[i]) || choices[i] >= groups[i].candidates().size())
      return false;
  }
  for (size_t i = 0; i < groups.size(); ++i) groups[i].choice = choices[i];
  return true;
}

}  // namespace opf
