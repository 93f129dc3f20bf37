#include "engine/tuning/candidate_budget.h"

#include <algorithm>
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
  // Equal launches go on sharing theirs. The old ones hold the sources until all are chosen.
  std::map<const Call*, Candidates> limited;
  for (const Launch* launch : launches) {
    const auto [own, is_new] = limited.try_emplace(&launch->candidates.front());
    if (!is_new) continue;
    std::vector<Call> calls;
    std::ranges::copy_if(launch->candidates, std::back_inserter(calls),
                         [&](const Call& call) { return !dropped.contains(SourceOf(call)); });
    own->second = Candidates(std::move(calls));
  }
  for (Launch* launch : launches) launch->candidates = limited.at(&launch->candidates.front());
}

}  // namespace opf
