// What `profile` makes of the times that it has measured.
#include "diagnostics/profile.h"

#include <gmock/gmock.h>

namespace opf {
namespace {

class Ceilings : public testing::Test {
 protected:
  Ceilings() {
    device.bytes_per_us = 1e6;
    device.cache_bytes = 10'000'000;
  }

  Roofline At(double us, int64_t megabytes, double products_us = 0) const {
    const Cost cost{.bytes = megabytes * 1'000'000,
                    .arithmetic_us = products_us,
                    .least_arithmetic_us = products_us};
    return AgainstCeilings(cost, {us, us}, device);
  }

  DeviceDescription device;
};

TEST_F(Ceilings, TheSlowerOfMemoryAndArithmeticBindsAKernel) {
  EXPECT_EQ(At(200, 100, 40).bound, Roofline::Bound::kMemory);
  EXPECT_EQ(At(200, 100, 40).roofline_us, 100);
  EXPECT_EQ(At(200, 100, 150).bound, Roofline::Bound::kArithmetic);
  EXPECT_EQ(At(200, 100, 150).roofline_us, 150);
}

TEST_F(Ceilings, LatencyBindsAKernelWithLessWorkThanALaunchTakes) {
  EXPECT_EQ(At(3, 1, 0.5).bound, Roofline::Bound::kLatency);
}

TEST_F(Ceilings, ATimeUnderTheDatasheetsIsFlagged) {
  EXPECT_TRUE(At(70, 100).beats_datasheet);
  EXPECT_FALSE(At(100, 100).beats_datasheet);
  EXPECT_TRUE(At(140, 1, 150).beats_datasheet);
  EXPECT_FALSE(At(150, 1, 150).beats_datasheet);
}

TEST_F(Ceilings, WhatTheCacheExplainsIsNotFlagged) {
  EXPECT_FALSE(At(4, 16).beats_datasheet);
  EXPECT_FALSE(At(85, 100).beats_datasheet);
}

std::vector<double> TimesWithoutMarks(const std::vector<double>& intervals_us, double run_us) {
  std::vector<double> times;
  for (const LaunchTime& time : WithoutMarks(intervals_us, run_us)) times.push_back(time.us);
  return times;
}

TEST(Marks, TheTimesAddUpToARunWithoutThem) {
  EXPECT_THAT(TimesWithoutMarks({5, 12, 103}, 114), testing::ElementsAre(3, 10, 101));
}

TEST(Marks, NoTimeGrowsOrFallsToNothing) {
  EXPECT_THAT(TimesWithoutMarks({5, 12}, 40), testing::ElementsAre(5, 12));
  EXPECT_THAT(TimesWithoutMarks({2, 20}, 16), testing::ElementsAre(0.5, 17));
}

}  // namespace
}  // namespace opf
