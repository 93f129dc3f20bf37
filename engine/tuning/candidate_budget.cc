#include "engine/tuning/candidate_budget.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

namespace opf {
namespace {

std::vector<Launch*> KernelLaunches(std::span<Plan* const> plans) {
  std::vector<Launch*> launches;
  for (Plan* plan : plans) {
    for (Step& step : plan->steps) {
      auto* segment = std::get_if<Segment>(&step);
      if (segment == nullptr) continue;
      for (Launch& launch : segment->launches) {
        if (std::holds_alternative<KernelCall>(launch.candidates.front()))
          launches.push_back(&launch);
      }
    }
  }
  return launches;
}

std::string_view SourceOf(const Call& call) { return std::get<KernelCall>(call).source; }

void EraseCandidates(const std::vector<Launch*>& launches,
                     absl::FunctionRef<bool(const Launch&, const Call&)> is_erased) {
  // Equal launches go on sharing theirs. The old ones hold the sources until all are chosen.
  std::map<const Call*, Candidates> left;
  for (const Launch* launch : launches) {
    const auto [own, is_new] = left.try_emplace(&launch->candidates.front(), launch->candidates);
    const auto erases = [&](const Call& call) { return is_erased(*launch, call); };
    if (!is_new || std::ranges::none_of(launch->candidates, erases)) continue;
    std::vector<Call> calls;
    std::ranges::remove_copy_if(launch->candidates, std::back_inserter(calls), erases);
    own->second = Candidates(std::move(calls));
  }
  for (Launch* launch : launches) launch->candidates = left.at(&launch->candidates.front());
}

}  // namespace

void LimitCandidates(std::span<Plan* const> plans, size_t most) {
  const std::vector<Launch*> launches = KernelLaunches(plans);
  std::map<std::string_view, double> served_us;
  for (const Launch* launch : launches) {
    for (const Call& call : launch->candidates) served_us[SourceOf(call)] += launch->cost.time_us;
    served_us[SourceOf(launch->candidates.front())] = HUGE_VAL;
  }
  if (served_us.size() <= most) return;
  std::vector<std::pair<std::string_view, double>> ranked(served_us.begin(), served_us.end());
  std::ranges::stable_sort(ranked, std::greater<>(), [](const auto& own) { return own.second; });
  std::set<std::string_view> dropped;
  for (const auto& [source, time_us] : std::span(ranked).subspan(most)) {
    if (time_us != HUGE_VAL) dropped.insert(source);
  }
  EraseCandidates(launches, [&](const Launch& /*launch*/, const Call& call) {
    return dropped.contains(SourceOf(call));
  });
}

void DropLongShots(Plan& plan) {
  constexpr double kLeastShare = 0.04;
  constexpr double kLeastTotalUs = 15;
  std::map<const Call*, double> total_us;
  for (const Launch* launch : plan.launches())
    total_us[&launch->candidates.front()] += launch->cost.time_us;
  const double least_us = std::max(kLeastShare * plan.predicted_us(), kLeastTotalUs);
  EraseCandidates(KernelLaunches(std::array{&plan}), [&](const Launch& launch, const Call& call) {
    return std::get<KernelCall>(call).is_long_shot &&
           total_us[&launch.candidates.front()] < least_us;
  });
}

}  // namespace opf
