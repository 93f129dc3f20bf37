#include "engine/tuning/candidate_budget.h"

#include <gmock/gmock.h>

namespace opf {
namespace {

using testing::ElementsAre;

// Each letter is the source of a candidate.
Launch LaunchOfSources(std::string_view letters, double time_us) {
  std::vector<Call> calls;
  for (const char letter : letters) calls.emplace_back(KernelCall{.source = {letter}});
  return {.cost = {.time_us = time_us}, .candidates = Candidates(std::move(calls))};
}

std::vector<std::string> SourcesWithin(size_t most) {
  std::array<Plan, 2> plans;
  plans[0].steps.emplace_back(Segment{{LaunchOfSources("abc", 3), LaunchOfSources("de", 5)}});
  plans[1].steps.emplace_back(Segment{{LaunchOfSources("fca", 3)}});
  LimitCandidates(std::array{&plans.front(), &plans.back()}, most);
  std::vector<std::string> sources;
  for (const Plan& plan : plans) {
    for (const Launch* launch : plan.launches()) {
      std::string& letters = sources.emplace_back();
      for (const Call& call : launch->candidates) letters += std::get<KernelCall>(call).source;
    }
  }
  return sources;
}

TEST(CandidateBudget, KeepsTheFirstsAndThenThoseThatServeLongest) {
  EXPECT_THAT(SourcesWithin(6), ElementsAre("abc", "de", "fca"));
  EXPECT_THAT(SourcesWithin(5), ElementsAre("ac", "de", "fca"));
  EXPECT_THAT(SourcesWithin(4), ElementsAre("ac", "d", "fca"));
  EXPECT_THAT(SourcesWithin(1), ElementsAre("a", "d", "fa"));
}

TEST(CandidateBudget, KeepsLongShotsOnlyForCostlyLayers) {
  const auto launch_of = [](double time_us) {
    return Launch{.cost = {.time_us = time_us},
                  .candidates = Candidates({KernelCall{}, KernelCall{.is_long_shot = true}})};
  };
  Segment segment{{launch_of(900), launch_of(20)}};
  segment.launches.insert(segment.launches.end(), 12, launch_of(5));
  Plan plan;
  plan.steps.emplace_back(std::move(segment));
  DropLongShots(plan);
  const std::vector<const Launch*> launches = plan.launches();
  EXPECT_EQ(launches[0]->candidates.size(), 2);
  EXPECT_EQ(launches[1]->candidates.size(), 1);
  EXPECT_EQ(launches[2]->candidates.size(), 2);
  EXPECT_EQ(&launches[2]->candidates.front(), &launches[3]->candidates.front());
}

}  // namespace
}  // namespace opf
