#include "runtime/rematerialize.h"

#include <gmock/gmock.h>

#include "runtime/memory_plan.h"

namespace opf {
namespace {

// A constant, what is prepared from it, and an output that is made of that.
Plan PlanThatPrepares(int64_t from_bytes, int64_t to_bytes, const KernelCall& kernel = {}) {
  using enum Buffer::Kind;
  return {.buffers = {{.kind = kConstant, .bytes = from_bytes},
                      {.kind = kPrepared, .bytes = to_bytes},
                      {.kind = kOutput, .bytes = to_bytes}},
          .preparation = {{.inputs = {0}, .outputs = {1}, .candidates = Candidates({kernel})}},
          .steps = {Segment{
              {{.inputs = {1}, .outputs = {2}, .candidates = Candidates({KernelCall()})}}}}};
}

bool IsRematerialized(const Plan& plan) {
  return RematerializeExpansions(plan).preparation.size() < plan.preparation.size();
}

TEST(Rematerialization, AnExpansionRunsFirstInASegmentOfItsOwn) {
  const Plan plan = RematerializeExpansions(PlanThatPrepares(1024, 1 << 20));
  EXPECT_THAT(plan.preparation, testing::IsEmpty());
  ASSERT_EQ(plan.steps.size(), 2);
  EXPECT_THAT(std::get<Segment>(plan.steps[0]).launches.at(0).outputs, testing::ElementsAre(1));
  EXPECT_EQ(PlanMemory(plan).bytes, 1 << 20);
}

TEST(Rematerialization, DecodedWeightsAndSmallValuesStayPrepared) {
  EXPECT_FALSE(IsRematerialized(PlanThatPrepares(1 << 20, 16 << 20)));
  EXPECT_FALSE(IsRematerialized(PlanThatPrepares(8, 4096)));
}

TEST(Rematerialization, WhatOtherPreparationReadsStays) {
  Plan plan = PlanThatPrepares(1024, 1 << 20);
  plan.buffers.push_back({.kind = Buffer::Kind::kPrepared, .bytes = 1 << 20});
  plan.preparation.push_back(
      {.inputs = {1}, .outputs = {3}, .candidates = Candidates({KernelCall()})});
  EXPECT_FALSE(IsRematerialized(plan));
}

TEST(Rematerialization, ItMakesNoPlanWaitForChecks) {
  Plan plan = PlanThatPrepares(1024, 1 << 20, {.checks_indices = true});
  EXPECT_FALSE(IsRematerialized(plan));
  std::get<Segment>(plan.steps[0]).launches[0].candidates = plan.preparation[0].candidates;
  EXPECT_TRUE(IsRematerialized(plan));
}

}  // namespace
}  // namespace opf
