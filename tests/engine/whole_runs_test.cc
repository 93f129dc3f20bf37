#include "engine/tuning/whole_runs.h"

#include <gmock/gmock.h>

namespace opf {
namespace {

using testing::IsEmpty;
using testing::SizeIs;

struct Layers {
  int count;
  double time_us;
  size_t candidates = 3;
};

Plan PlanOfLayers(const std::vector<Layers>& all) {
  Segment segment;
  for (const auto& [count, time_us, candidates] : all) {
    const Launch launch{.cost = {.time_us = time_us},
                        .candidates = Candidates(std::vector<Call>(candidates, KernelCall{}))};
    segment.launches.insert(segment.launches.end(), count, launch);
  }
  Plan plan;
  plan.steps.emplace_back(std::move(segment));
  return plan;
}

TEST(WholeRuns, TryTheShortLaunchesThatTakeLongestTogether) {
  const Plan plan = PlanOfLayers({{2, 5}, {12, 4}, {1, 2}, {1, 50}, {9, 6, 1}});
  const std::vector<LaunchGroup> groups = GroupsWorthWholeRuns(plan);
  ASSERT_THAT(groups, SizeIs(2));
  EXPECT_THAT(groups[0].launches, SizeIs(12));
  EXPECT_THAT(groups[1].launches, SizeIs(2));
  EXPECT_THAT(GroupsWorthWholeRuns(PlanOfLayers({{1, 20}})), IsEmpty());
  EXPECT_THAT(GroupsWorthWholeRuns(PlanOfLayers({{500, 20}})), IsEmpty());
}

TEST(WholeRuns, TakeALimitedTime) {
  const Plan plan = PlanOfLayers(std::vector<Layers>(40, {1, 25, 8}));
  EXPECT_THAT(GroupsWorthWholeRuns(plan), SizeIs(4));
}

TEST(WholeRuns, ChangeAChoiceOnlyForAGainThatRepeats) {
  const Plan plan = PlanOfLayers({{12, 6}, {12, 5}, {12, 4}});
  std::vector<LaunchGroup> groups = GroupsWorthWholeRuns(plan);
  bool has_blipped = false;
  ChooseByWholeRuns(groups, [&] {
    const bool blips = groups[2].choice == 1 && !std::exchange(has_blipped, true);
    return 200 - (groups[0].choice == 2 ? 5 : 0) - (groups[1].choice == 1 ? 0.1 : 0) -
           (blips ? 9 : 0);
  });
  EXPECT_EQ(WriteChoices(groups), "2 0 0");
}

TEST(WholeRuns, IgnoreAStoredChoiceThatDoesNotFit) {
  const Plan plan = PlanOfLayers({{12, 6}, {12, 5}});
  std::vector<LaunchGroup> groups = GroupsWorthWholeRuns(plan);
  EXPECT_TRUE(ReadChoices("1 2", groups));
  for (const char* text : {"", "0", "0 3", "0 -1", "0 x", "0 0 0"})
    EXPECT_FALSE(ReadChoices(text, groups));
  EXPECT_EQ(WriteChoices(groups), "1 2");
}

}  // namespace
}  // namespace opf
